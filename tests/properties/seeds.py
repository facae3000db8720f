"""Which seeds a property is tried on. A failure names its seed, and repeats with it.

PROPERTY_SEEDS=1000:2000 tries those instead, for a longer hunt.
"""

import os

import pytest


def seeds(quick, long):
    """Parametrises `seed`: so many in `make test`, and so many in all in `make test-all`."""
    if chosen := os.environ.get("PROPERTY_SEEDS"):
        return pytest.mark.parametrize("seed", range(*map(int, chosen.split(":"))))
    later = [pytest.param(seed, marks=pytest.mark.long) for seed in range(quick, long)]
    return pytest.mark.parametrize("seed", [*range(quick), *later])
