"""The plugins in examples/, each installed by pip as a distribution of its own."""

import json
import shutil

import pytest

from hidet.cli import main
from hidet.cli.new_plugin import KINDS
from tests.support.marks import sampled
from tests.support.processes import ROOT, Sandbox

EXAMPLES = sorted(path.parent for path in ROOT.glob("examples/plugins/*/pyproject.toml"))
OBSERVE = """
import json, hidet
from hidet import ops

a, b = hidet.symbol(["n"]), hidet.symbol(["n"])
with hidet.graph.PassContext().set_verbose():
    graph = hidet.graph.optimize(hidet.trace_from([ops.exp(a) * ops.exp(b), ops.pow(a, 1.5)], [a, b]))
print(json.dumps(sorted(op.name for op in graph.nodes)))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("examples"))
    sandbox.pip_install(*EXAMPLES)
    return sandbox


def run_tests(sandbox, *projects):
    """Away from their projects, so that they import what was installed."""
    (folder := sandbox.folder / "checks").mkdir()
    files = [shutil.copy(test, folder) for project in projects for test in project.glob("test_*.py")]
    assert len(files) == len(projects)
    assert "skipped" not in sandbox.run("-m", "pytest", "-q", "--tb=short", folder).stdout


def test_their_own_tests_pass(installed):
    run_tests(installed, *EXAMPLES)


def test_they_are_listed_with_what_they_bring(installed):
    listing = " ".join(installed.hidet("plugins").stdout.split())
    assert "example_rewrite example-rewrite 1.0 active register_rewrite_rule" in listing
    details = " ".join(installed.hidet("plugins", "example_resolve").stdout.split())
    assert details.endswith("register_resolve_rule ThreeHalvesPower for PowOp")


def test_a_verbose_build_names_their_rules_until_they_are_disabled(installed):
    *said, operators = installed.script(OBSERVE).stdout.splitlines()
    assert json.loads(operators) == ["Add", "Exp", "Multiply", "Sqrt"]
    assert any(line.startswith("the rewrite rule 'MergeExponentials' of example_rewrite rewrote") for line in said)

    (config := installed.folder / "off.toml").write_text('[plugins]\ndisable = ["example_rewrite", "example_resolve"]')
    for off in {"HIDET_CONFIG": str(config)}, {"HIDET_DISABLE_PLUGINS": "example_rewrite,example_resolve"}:
        assert json.loads(installed.script(OBSERVE, **off).stdout.splitlines()[-1]) == ["Exp", "Exp", "Multiply", "Pow"]


@pytest.mark.parametrize("kind", sampled(KINDS, "rewrite"))
def test_a_new_plugin_installs_and_passes_its_tests(kind, tmp_path):
    project = tmp_path / "mine"
    assert main(["new-plugin", "my-first", "--kind", kind, "-o", str(project)]) == 0
    assert sorted(path.name for path in project.iterdir()) == ["my_first.py", "pyproject.toml", "test_my_first.py"]
    sandbox = Sandbox(tmp_path)
    sandbox.pip_install(project)
    assert (sandbox.site / "my_first-1.0.dist-info").is_dir()
    run_tests(sandbox, project)


@pytest.mark.parametrize(
    ("name", "message"),
    [("My Rules", "cannot name a module"), ("json", "already named"), ("cpu", "already named"), ("full", "not empty")],
)
def test_a_new_plugin_replaces_nothing(name, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/pyproject.toml").write_text("mine")
    assert main(["new-plugin", name, "--kind", "rewrite"]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]
