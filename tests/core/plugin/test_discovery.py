import json

import pytest

RULES = """
from hidet_core import SubgraphRewriteRule, hookimpl

@hookimpl
def register_rewrite_rule():
    rules = [SubgraphRewriteRule(name) for name in {priorities}]
    for rule in rules:
        rule.priority = {priorities}[rule.name]
    return rules
"""

LIST_RULES = """
import json
from hidet_core.passes.rewrite import REWRITE_RULES
print(json.dumps([[found.plugin, found.record.name] for found in REWRITE_RULES.contributions()]))
"""

HEADER = "from hidet_core import *\n"
WORKING = "@hookimpl\ndef register_rewrite_rule():\n    return [SubgraphRewriteRule('stray')]\n"

BROKEN = {
    "import": ("import no_such_package", "ModuleNotFoundError: No module named 'no_such_package'"),
    "syntax": ("def (", "SyntaxError"),
    "misspelt hook": (
        WORKING + "@hookimpl\ndef register_resolve_rules(): return []",
        "unknown hook 'register_resolve_rules'; did you mean 'register_resolve_rule'?",
    ),
    "no decorator": ("def register_rewrite_rule(): return []", "lacks the decorator @hookimpl"),
    "argument": ("@hookimpl\ndef register_rewrite_rule(graph): return []", "graph"),
    "raises": ("@hookimpl\ndef register_rewrite_rule(): 1 / 0", "its register_rewrite_rule raised ZeroDivisionError"),
    "no list": ("@hookimpl\ndef register_rewrite_rule(): return SubgraphRewriteRule()", "must return a list"),
    "class": ("@hookimpl\ndef register_rewrite_rule(): return [SubgraphRewriteRule]", "SubgraphRewriteRule instances"),
    "phase": (WORKING + "SubgraphRewriteRule = type('R', (SubgraphRewriteRule,), {'phase': 'late'})", "whose phase"),
    "registers on import": (
        "from hidet_core.passes.rewrite import register_rewrite_rule\nregister_rewrite_rule(SubgraphRewriteRule())",
        "cannot use the registry while it is being imported",
    ),
}


def rules(done):
    return [tuple(pair) for pair in json.loads(done.stdout)]


def configure(sandbox, **lists):
    lines = [f"{key} = {names!r}" for key, names in lists.items()]
    (sandbox.folder / "hidet.toml").write_text("\n".join(["[plugins]", *lines]))


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_named_and_the_rest_work(sandbox, fault):
    source, reason = BROKEN[fault]
    sandbox.install("broken", HEADER + source)
    sandbox.install("sound", RULES.format(priorities={"kept": 0}))
    done = sandbox.script(LIST_RULES)
    (warning,) = [line for line in done.stderr.splitlines() if "PluginWarning:" in line]
    assert "the plugin 'broken' is left out" in warning
    assert reason in warning
    assert ("sound", "kept") in rules(done)
    assert "broken" not in dict(rules(done))


def test_a_plugin_whose_own_import_starts_discovery_is_not_lost_in_silence(sandbox):
    sandbox.install("eager", HEADER + "PATTERN = TensorPattern.tensor() + TensorPattern.tensor()\n" + WORKING)
    assert "'eager' is left out" in sandbox.script("import eager_module").stderr


def test_one_bad_hook_takes_the_plugins_other_records_with_it(sandbox):
    sandbox.install("half", HEADER + WORKING + "@hookimpl\ndef register_pass(): return [3]")
    done = sandbox.script("from hidet_core.passes.graph_pass import PASSES\nPASSES.records()" + LIST_RULES)
    assert "half" not in dict(rules(done))


@pytest.mark.parametrize("fault", ["import", "misspelt hook", "raises"])
def test_a_required_plugin_must_work(sandbox, fault):
    sandbox.install("broken", HEADER + BROKEN[fault][0])
    configure(sandbox, require=["broken"])
    last_line = sandbox.script(LIST_RULES, status=1).stderr.splitlines()[-1]
    assert f"PluginError: the plugin 'broken' is required by {sandbox.folder / 'hidet.toml'}, but" in last_line


def test_a_required_plugin_must_be_installed_and_enabled(sandbox):
    sandbox.install("mine", HEADER + WORKING)
    configure(sandbox, require=["mine"])
    assert ("mine", "stray") in rules(sandbox.script(LIST_RULES))
    assert (
        "disabled by HIDET_DISABLE_PLUGINS" in sandbox.script(LIST_RULES, status=1, HIDET_DISABLE_PLUGINS="mine").stderr
    )
    configure(sandbox, require=["mien"])
    assert "is not installed; did you mean 'mine'?" in sandbox.script(LIST_RULES, status=1).stderr


def test_a_disabled_plugin_is_never_imported(sandbox):
    sandbox.install("loud", "raise SystemExit(3)")
    configure(sandbox, disable=["loud"])
    assert sandbox.script(LIST_RULES).stderr == ""


def test_disabling_an_unknown_plugin_only_warns(sandbox):
    assert "did you mean 'cpu_schedules'?" in sandbox.script(LIST_RULES, HIDET_DISABLE_PLUGINS="cpu_schedule").stderr


def test_a_converter_lies_dormant_while_its_frontend_is_disabled(sandbox):
    sandbox.install("mine", HEADER + WORKING + "@hookimpl\ndef register_onnx_converter(): return []")
    done = sandbox.script(LIST_RULES, HIDET_DISABLE_PLUGINS="onnx")
    assert ("mine", "stray") in rules(done)
    assert done.stderr == ""


def test_two_distributions_may_not_share_a_plugin_name(sandbox):
    sandbox.install("cpu", "", distribution="rival")
    last_line = sandbox.script(LIST_RULES, status=1).stderr.splitlines()[-1]
    assert all(word in last_line for word in ("rival", "hidet-core", "uninstall one"))


def test_a_plugin_may_specify_a_hook_for_one_that_loads_before_it(sandbox):
    sandbox.install("zhost", HEADER + "@hookspec\ndef register_greeting(): ...")
    sandbox.install("guest", HEADER + "@hookimpl\ndef register_greeting():\n    print('called')\n    return ['hello']")
    done = sandbox.script(HEADER + "hook = Hook.of('register_greeting', str)\nprint(hook.records(), hook.records())")
    assert done.stdout == "called\n['hello'] ['hello']\n"


@pytest.mark.parametrize("folders", [("one", "two"), ("two", "one")])
def test_order_is_declared_whatever_the_order_of_discovery(sandbox, folders):
    for folder, name, priorities in (
        ("one", "zeta", {"urgent": 10**6, "plain": 0}),
        ("two", "alpha", {"second": 0, "first": 0, "idle": -(10**6)}),
    ):
        sandbox.install(name, RULES.format(priorities=priorities))
        sandbox.site.rename(sandbox.folder / folder)
    direct = """
from hidet_core.passes.rewrite import SubgraphRewriteRule, register_rewrite_rule
register_rewrite_rule(SubgraphRewriteRule("earlier"))
register_rewrite_rule(SubgraphRewriteRule("later"))
"""
    found = rules(sandbox.script(direct + LIST_RULES, PYTHONPATH=":".join(folders)))
    assert [name for _, name in found[:3]] == ["later", "earlier", "urgent"]
    start = found.index(("alpha", "second"))
    assert found[start : start + 3] == [("alpha", "second"), ("alpha", "first"), ("zeta", "plain")]
    assert "rewrite" in dict(found[start + 3 :]), "at equal priority a bundled plugin follows 'zeta'"
    assert found[-1] == ("alpha", "idle")


def test_threads_that_race_to_discover_share_one_registry(sandbox):
    sandbox.install("slow", "import time\nprint('imported')\ntime.sleep(0.2)")
    done = sandbox.script("""
        from concurrent.futures import ThreadPoolExecutor
        from hidet_core.plugin.registry import registry
        with ThreadPoolExecutor(4) as pool:
            print(len(set(pool.map(lambda _: registry(), range(4)))))
    """)
    assert done.stdout.split() == ["imported", "1"]
