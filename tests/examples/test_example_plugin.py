"""The plugin in examples/, installed by pip as a distribution of its own."""

import json

import pytest

from tests.support.processes import ROOT, Sandbox

OBSERVE = """
import json, hidet, numpy as np
from hidet import ops

a, b = hidet.symbol(["n"]), hidet.symbol(["n"])
graph = hidet.graph.optimize(hidet.trace_from([ops.exp(a) * ops.exp(b), ops.pow(a, 1.5), ops.pow(b, 2.7)], [a, b]))
x, y = np.random.default_rng(0).uniform(0, 2, (2, 50)).astype(np.float32)
for output, expected in zip(graph.build()(x, y), [np.exp(x + y), x**1.5, y**2.7], strict=True):
    np.testing.assert_allclose(output.numpy(), expected, rtol=1e-5)
print(json.dumps(sorted(op.name for op in graph.nodes)))
"""
WITH_RULES = ["Add", "Exp", "Multiply", "Pow", "Sqrt"]
WITHOUT_RULES = ["Exp", "Exp", "Multiply", "Pow", "Pow"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    installer = Sandbox(tmp_path_factory.mktemp("example"))
    installer.pip_install(ROOT / "examples/plugin")
    return installer.site


@pytest.fixture
def sandbox(tmp_path, site):
    return Sandbox(tmp_path, {"PYTHONPATH": str(site)})


def operators(sandbox, **env):
    done = sandbox.script(OBSERVE, **env)
    assert done.stderr == ""
    return json.loads(done.stdout)


def test_both_rules_act(sandbox):
    assert operators(sandbox) == WITH_RULES
    listing = " ".join(sandbox.hidet("plugins").stdout.split())
    assert "example hidet-example 1.0 active register_resolve_rule, register_rewrite_rule" in listing


def test_a_file_stops_them(sandbox):
    (sandbox.folder / "hidet.toml").write_text('[plugins]\ndisable = ["example"]\n')
    assert operators(sandbox) == WITHOUT_RULES


def test_the_environment_stops_them(sandbox):
    assert operators(sandbox, HIDET_DISABLE_PLUGINS="example") == WITHOUT_RULES
