"""Parameters of which `make test` runs a sample, and `make test-all` the whole."""

import zlib

import pytest


def sampled(values, *quick):
    """`values`, with all but those in `quick` marked as long. A tuple is several arguments."""
    assert all(value in values for value in quick)
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else [value]), marks=() if value in quick else pytest.mark.long
        )
        for value in values
    ]


def in_turn(metafunc, fixture, values, ids):
    """Parametrise a fixture. One value is quick, and the test's name picks which, so that the tests cover them all."""
    if fixture in metafunc.fixturenames:
        quick = values[zlib.crc32(metafunc.function.__name__.encode()) % len(values)]
        params = [pytest.param(value, marks=() if value == quick else pytest.mark.long) for value in values]
        metafunc.parametrize(fixture, params, indirect=True, ids=ids)
