"""A fixture for tests that register or clear rules. Import it into a test module or a conftest to use it."""

import copy

import pytest

from hidet_core.plugin import registry


@pytest.fixture
def scratch_registry(monkeypatch):
    """Puts a copy in place of the process's registry, so that what the test changes ends with the test."""
    original = registry.registry()
    scratch = copy.copy(original)
    scratch._collected = dict(original._collected)
    scratch._direct = copy.copy(original._direct)
    scratch._direct.update({hook: list(records) for hook, records in original._direct.items()})
    monkeypatch.setattr(registry, "_registry", scratch)
    return scratch
