import pytest

from hidet_core import HidetError, option
from hidet_core.plugin.registry import Registry
from tests.support.registry import forget_configuration


def configuration():
    """What is set, as a process that starts now would find it."""
    return {name: setting for name, each in Registry().options().items() if (setting := each.setting())}


def refusal():
    with pytest.raises(HidetError) as caught:
        configuration()
    return str(caught.value)


def test_each_source_overrides_the_weaker_ones(blank, monkeypatch):
    def threads():
        forget_configuration()
        return option.get_num_threads()

    (blank / "user/hidet.toml").write_text("num_threads = 11\nparallel_build = false")
    assert threads() == 11
    (blank / "work/pyproject.toml").write_text("[project]\nname = 'x'\n[tool.hidet]\nnum_threads = 12")
    assert threads() == 12
    (blank / "work/hidet.toml").write_text("num_threads = 13")
    assert threads() == 13
    (blank / "named.toml").write_text("num_threads = 14")
    monkeypatch.setenv("HIDET_CONFIG", str(blank / "named.toml"))
    assert threads() == 14
    monkeypatch.setenv("HIDET_NUM_THREADS", "15")
    assert threads() == 15
    option.num_threads(16)
    assert threads() == 16
    assert option.get_parallel_build() is False, "a key that no stronger source sets is kept"


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_windows_saves_them(blank, start, newline):
    text = start + newline.join(["num_threads = 3  # caf\xe9", "", "[plugins]", 'disable = ["onnx", "cuda"]', ""])
    (blank / "work/hidet.toml").write_bytes(text.encode())
    assert {key: setting.value for key, setting in configuration().items()} == {
        "num_threads": 3,
        "plugins.disable": ("onnx", "cuda"),
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("num_thread = 2", "did you mean 'num_threads'?"),
        ("[plugins]\ndisabled = ['cpu']", "did you mean 'plugins.disable'?"),
        ("[plugins]\ndisable = 'cpu'", "must be a list of plugin names"),
        ("num_threads = 0", "from 1 to"),
        ("num_threads = true", "from 1 to"),
        ("num_threads = '2'", "from 1 to"),
        ("parallel_build = 1", "true or false"),
        ("search_space = 3", "0, 1 or 2"),
        ("num_threads = ", "cannot read"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(blank, text, expected):
    (blank / "work/hidet.toml").write_text(text)
    assert expected in refusal()
    assert str(blank / "work/hidet.toml") in refusal()


def test_a_file_that_is_not_utf8_is_refused(blank):
    (blank / "work/hidet.toml").write_text("num_threads = 2", encoding="utf-16")
    assert "utf-8" in refusal()


@pytest.mark.parametrize("text", ["", "tool = 3", "[tool.other]\nnum_thread = 1"])
def test_the_rest_of_pyproject_is_ignored(blank, text):
    (blank / "work/pyproject.toml").write_text(text)
    assert configuration() == {}


def test_tool_hidet_must_be_a_table(blank):
    (blank / "work/pyproject.toml").write_text("[tool]\nhidet = 3")
    assert "tool.hidet must be a table" in refusal()


@pytest.mark.parametrize(("key", "variable"), [("cc", "CC"), ("cache_dir", "HIDET_CACHE_DIR")])
@pytest.mark.parametrize(("file", "table"), [("hidet.toml", ""), ("pyproject.toml", "[tool.hidet]\n")])
def test_the_working_directory_may_not_choose_what_runs(blank, key, variable, file, table):
    (blank / "work" / file).write_text(f"{table}{key} = './mine'")
    assert f"may not set {key!r}" in refusal()
    assert f"set {variable}" in refusal()


def test_the_users_file_may_and_its_paths_are_relative_to_it(blank):
    (blank / "user/hidet.toml").write_text("cc = 'ccache clang'\ncache_dir = 'kernels'")
    assert option.get_cc() == "ccache clang"
    assert option.get_cache_dir() == str(blank / "user/kernels")


def test_a_named_file_must_exist(blank, monkeypatch):
    monkeypatch.setenv("HIDET_CONFIG", "missing.toml")
    assert str(blank / "work/missing.toml") in refusal()


@pytest.mark.parametrize("text", ["two", "-1", "2.5", "0"])
def test_a_bad_variable_is_named(blank, monkeypatch, text):
    monkeypatch.setenv("HIDET_NUM_THREADS", text)
    assert refusal().startswith("HIDET_NUM_THREADS: ")


@pytest.mark.parametrize(
    ("text", "names"), [("onnx,cuda", ("onnx", "cuda")), (" onnx, cuda ,", ("onnx", "cuda")), ("", ())]
)
def test_the_variable_replaces_the_files_list_of_plugins(blank, monkeypatch, text, names):
    (blank / "work/hidet.toml").write_text("[plugins]\ndisable = ['torch']")
    monkeypatch.setenv("HIDET_DISABLE_PLUGINS", text)
    assert configuration()["plugins.disable"].value == names


@pytest.mark.parametrize("text", ["", " "])
def test_other_blank_variables_are_unset(blank, monkeypatch, text):
    for variable in "CC", "HIDET_NUM_THREADS", "HIDET_CACHE_DIR":
        monkeypatch.setenv(variable, text)
    assert configuration() == {}
