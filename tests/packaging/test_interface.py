import inspect

from tests.support.api_reference import SNAPSHOT, entries, snapshot


def test_the_public_interface_is_as_its_snapshot_says():
    """After a deliberate change, run `python -m tests.support.api_reference`."""
    assert snapshot().splitlines() == SNAPSHOT.read_text().splitlines()


def test_every_public_name_has_a_docstring_for_the_reference():
    assert [entry.name for entry in entries() if entry.thing is not None and not inspect.getdoc(entry.thing)] == []
