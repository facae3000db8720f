import numpy as np
from example_c_kernel import biquad

import hidet


def test_a_saved_graph_calls_it(tmp_path):
    x = hidet.symbol(["rows", "length"])
    hidet.compile(hidet.trace_from(biquad(2 * x, [1, 0, 0], [-1, 0]) + 1)).save(tmp_path / "sums.hidet")
    array = np.random.default_rng(0).standard_normal((3, 50), np.float32)
    found = hidet.load_compiled_graph(tmp_path / "sums.hidet")(array)
    np.testing.assert_allclose(found.numpy(), np.cumsum(2 * array, 1) + 1, atol=1e-4)
