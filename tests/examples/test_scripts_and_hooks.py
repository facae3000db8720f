"""The scripts in examples/, and the examples in docs/plugins.md and docs/kernels.md."""

import re

import pytest

from hidet_core.plugin.registry import registry
from tests.support.processes import ROOT, Sandbox

EXPECTED = {
    "custom_operator.py": "at once: [[25.0, 2.0]]\nkernels: 1\nthe compiled graph matches NumPy\n",
    "flow_graph.py": "batch 1 matches NumPy\nbatch 37 matches NumPy\n",
}

# Each hook's section holds a plugin, then a session that shows it at work.
MANUAL = (ROOT / "docs/plugins.md").read_text()
SECTIONS = dict(re.findall(r"^### `(register_\w+)`\n(.*?)(?=^##|\Z)", MANUAL, re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_a_tutorial_runs(tmp_path, script):
    assert Sandbox(tmp_path).run(ROOT / "examples" / script).stdout.endswith(EXPECTED[script])


def test_the_manual_has_a_section_for_every_hook():
    assert set(SECTIONS) == set(vars(registry()._manager.hook))


@pytest.mark.parametrize("hook", SECTIONS)
def test_a_hooks_example_does_what_the_manual_shows(tmp_path, hook):
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", SECTIONS[hook], re.MULTILINE | re.DOTALL))
    sandbox = Sandbox(tmp_path)
    sandbox.install("mine", blocks["python"])
    (tmp_path / "session.txt").write_text(">>> import hidet\n" + blocks["pycon"])
    assert sandbox.run("-m", "doctest", "session.txt").stderr == ""


def test_the_kernel_guides_example_does_what_it_shows(tmp_path):
    blocks = dict(re.findall(r"^```(python|pycon)\n(.*?)^```", (ROOT / "docs/kernels.md").read_text(), re.M | re.S))
    sandbox = Sandbox(tmp_path)
    sandbox.install("mine", blocks["python"])
    (tmp_path / "session.txt").write_text(blocks["pycon"])
    assert sandbox.run("-m", "doctest", "session.txt").stderr == ""
