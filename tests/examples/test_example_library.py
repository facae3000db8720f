"""The library target in examples/, installed by pip as a distribution of its own."""

from tests.support.processes import ROOT, Sandbox


def test_products_run_on_openblas(tmp_path):
    sandbox = Sandbox(tmp_path)
    sandbox.pip_install(ROOT / "examples/library")
    sandbox.script("""
        import hidet, numpy as np
        x, w = np.random.randn(2, 9, 30).astype(np.float32), np.random.randn(30, 17).astype(np.float32)
        graph = hidet.trace_from(hidet.ops.relu(hidet.symbol([2, "n", 30]) @ hidet.asarray(w)))
        compiled = hidet.compile(graph, libraries=["openblas"])
        assert (compiled.kernels[0].name, compiled.kernels[0].provider) == ("openblas.sgemm", "openblas")
        np.testing.assert_allclose(compiled(x).numpy(), np.maximum(x @ w, 0), atol=1e-4)
    """)
