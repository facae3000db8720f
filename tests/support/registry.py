"""A fixture for tests that register or clear rules. Import it into a test module or a conftest to use it."""

import pytest

from hidet_core.plugin import config, registry, settings


def forget_configuration():
    for read_once in config.config_files, config.file_settings, settings.configured:
        read_once.cache_clear()


@pytest.fixture
def scratch_registry(monkeypatch):
    """Puts a copy in place of the process's registry, so that what the test changes ends with the test."""
    scratch = registry.registry().copy()
    monkeypatch.setattr(registry, "_registry", scratch)
    return scratch
