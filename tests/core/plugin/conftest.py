import pytest

from hidet_core.plugin import config, settings
from tests.support.processes import Sandbox
from tests.support.registry import forget_configuration


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture
def blank(tmp_path, monkeypatch):
    """An empty working directory, with nothing configured and no option set."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "user").mkdir()
    monkeypatch.setattr(config, "user_config_file", lambda: tmp_path / "user" / "hidet.toml")
    for variable in "HIDET_CACHE_DIR", "CC":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(settings, "_process", {})
    forget_configuration()
    yield tmp_path
    forget_configuration()
