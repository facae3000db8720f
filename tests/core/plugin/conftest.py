import pytest

from hidet_core.plugin import config, option
from tests.support.processes import Sandbox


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
    monkeypatch.setattr(option, "_process", {})
    config.configuration.cache_clear()
    yield tmp_path
    config.configuration.cache_clear()
