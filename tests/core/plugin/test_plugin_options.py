import pytest

from hidet_core import HidetError, Option

PLUGIN = """
from hidet_core import Option, hookimpl

THRESHOLD = Option("my_rules.threshold", 2, "The fewest uses", env="MY_THRESHOLD", argument="uses")

@hookimpl
def register_option():
    return [THRESHOLD]
"""
SHOW = "import hidet; print(hidet.option.my_rules.get_threshold())"


@pytest.fixture
def configured(sandbox):
    sandbox.install("my_rules", PLUGIN)
    (sandbox.folder / "hidet.toml").write_text("[my_rules]\nthreshold = 3")
    return sandbox


def test_a_plugins_option_is_set_like_the_cores(configured):
    assert configured.script(SHOW).stdout == "3\n"
    assert configured.script(SHOW, MY_THRESHOLD="4").stdout == "4\n"
    assert "my_rules.threshold = 3" in configured.hidet("doctor").stdout
    configured.script("""
        import hidet, hidet_core, my_rules_module
        before = hidet_core.build_fingerprint()
        with hidet.option.context():
            hidet.option.my_rules.threshold(uses=5)
            assert my_rules_module.THRESHOLD.get() == 5
            assert hidet_core.build_fingerprint() != before
        assert my_rules_module.THRESHOLD.get() == 3
        assert hidet_core.build_fingerprint() == before
    """)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("threshold = 'many'", "must be a whole number"), ("treshold = 3", "did you mean 'my_rules.threshold'?")],
)
def test_a_mistake_is_named(configured, line, cause):
    (configured.folder / "hidet.toml").write_text(f"[my_rules]\n{line}")
    assert cause in configured.script(SHOW, status=1).stderr


def test_the_table_of_a_disabled_plugin_is_no_mistake(configured):
    done = configured.script(SHOW, status=1, HIDET_DISABLE_PLUGINS="my_rules")
    assert "hidet.option has no 'my_rules'" in done.stderr
    assert "'my_rules' is disabled by HIDET_DISABLE_PLUGINS" in done.stderr


def test_a_plugin_cannot_take_over_an_option(sandbox):
    sandbox.install("my_rules", PLUGIN.replace("my_rules.threshold", "num_threads"))
    assert "declares the option 'num_threads', which exists" in sandbox.hidet("plugins").stdout


@pytest.mark.parametrize(
    ("default", "good", "kept", "bad"), [(0.5, 1, 1.0, True), ((), ["a"], ("a",), "a"), (1, 2, 2, 2.0)]
)
def test_the_default_gives_the_type(default, good, kept, bad):
    option = Option("x", default)
    assert repr(option.checked(good, "here")) == repr(kept)
    with pytest.raises(HidetError, match="here: x must be"):
        option.checked(bad, "here")
