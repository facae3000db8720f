import numpy as np
import onnx
import torch
from example_operator import soft_cap

import hidet
from hidet.testing import check_operator

X = 3 * np.random.default_rng(0).standard_normal((4, 9), np.float32)
W = np.random.default_rng(1).standard_normal((9, 20), np.float32)


def reference(x):
    return 2 * np.tanh(x / 2)


def test_it_matches_numpy():
    check_operator(lambda x: soft_cap(x, 2.0), reference, X, shapes=[["n", 9]], more=[[X[:0]]])


def test_from_onnx_it_fuses_into_the_matmul():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "example_operator" : 1]>
        head (float[n, 9] x) => (float[n, 20] y) { h = MatMul(x, w)  y = example_operator.SoftCap <limit = 2.0> (h) }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    compiled = hidet.compile(model)
    assert [(step.name, step.provider) for step in compiled.kernels] == [("matmul_soft_cap", "cpu_schedules")]
    np.testing.assert_allclose(compiled.run({"x": X})["y"], reference(X @ W), atol=1e-5)


def test_from_torch():
    torch.library.define("example_operator::soft_cap", "(Tensor x, float limit=30.0) -> Tensor")
    torch.library.register_fake("example_operator::soft_cap", lambda x, limit=30.0: torch.empty_like(x))
    compiled = torch.compile(torch.ops.example_operator.soft_cap, backend="hidet", options={"strict": True})
    np.testing.assert_allclose(compiled(torch.from_numpy(X), 2.0), reference(X), atol=1e-5)
