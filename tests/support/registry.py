"""A fixture for tests that register or clear rules. Import it into a test module or a conftest to use it."""

import pytest

from hidet_core.plugin import registry


@pytest.fixture
def scratch_registry(monkeypatch):
    """Puts a copy in place of the process's registry, so that what the test changes ends with the test."""
    scratch = registry.registry().copy()
    monkeypatch.setattr(registry, "_registry", scratch)
    return scratch
