import numpy as np

import hidet
from hidet import ops


def build(x, w):
    graph = hidet.trace_from(ops.relu(hidet.symbol([2, "n", 30], x.dtype) @ hidet.asarray(w)))
    compiled = hidet.compile(graph, libraries=["example_library"])
    np.testing.assert_allclose(compiled(x).numpy(), np.maximum(x @ w, 0), atol=1e-4)
    return compiled


def test_it_takes_float32_and_says_why_not_the_rest():
    x, w = np.random.randn(2, 9, 30), np.random.randn(30, 17)
    assert build(x.astype(np.float32), w.astype(np.float32)).kernels[0].name == "example_library.sgemm"
    assert [each.reason for each in build(x, w).declined] == ["sgemm takes float32"]
