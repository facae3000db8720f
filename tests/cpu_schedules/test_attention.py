import numpy as np

import hidet_ops as ops
from hidet_core import PassContext, option, symbol, trace_from
from hidet_core.ir import Symbol
from hidet_core.ir.evaluate import size_evaluator
from hidet_core.runtime.plan import THREADS


def test_masks_causality_and_rows_that_see_nothing(against_generic):
    def variants(q, k, v, mask):
        keys, visible = k.transpose(-1, -2), mask > 0
        return [
            ops.attention(q, keys, v, ops.where(visible, mask, -np.inf)),
            ops.attention(q * 0.5, keys, v, is_causal=True),
            ops.attention(q, keys, v, visible, is_causal=True, zero_rows="masked"),
            ops.attention(q, keys, v, visible[:, :, 0, None], zero_rows="nan"),
        ]

    def alter(q, k, v, mask):
        mask[0, ..., mask.shape[-1] // 3 :] = -1
        mask[:, :, 1:2] = -1
        q[-1, 0, 2:3, 0] = np.nan

    sizes = [dict(zip("st", row, strict=True)) for row in [(1, 1), (7, 200), (150, 67), (3, 0)]]
    shapes = [[2, 3, "s", 20], [2, 3, "t", 20], [2, 3, "t", 70], [2, 1, "s", "t"]]
    compiled = against_generic(variants, shapes, sizes, tolerance=1e-5, alter=alter)
    assert [kernel.schedule for kernel in compiled.kernels].count("attention") == 4


def test_grouped_heads_and_empty_sequences(against_generic):
    def grouped(q, k, v):
        return [ops.attention(q, k.transpose(-1, -2), v, is_causal=causal) for causal in (False, True)]

    sizes = [dict(zip("st", row, strict=True)) for row in [(1, 90), (11, 11), (3, 0), (0, 5)]]
    against_generic(grouped, [[2, 3, "s", 8], [2, 1, "t", 8], [1, 1, "t", 5]], sizes, tolerance=1e-5)


def test_halves(against_generic):
    against_generic(ops.attention, [[9, 16], [16, 64], [64, 16]], dtype="float16", tolerance=1e-3)


def build():
    x = symbol([2, "s", 48])
    q, k, v = ops.split(x, 3, -1)
    return trace_from(ops.attention(q, k.transpose(-1, -2), v, is_causal=True), x).build()


def test_memory_does_not_grow_with_the_sequence_and_threads_change_no_bit():
    compiled, results = build(), set()
    (slot,) = compiled.graph_execution.slots
    assert len({size_evaluator({THREADS: 2, Symbol("s"): length})(slot[0]) for length in (10**4, 10**6)}) == 1
    x = np.random.randn(2, 300, 48).astype(np.float32)
    for threads in 1, 2, 7:
        with option.context():
            option.num_threads(threads)
            results.add(build()(x).numpy().tobytes())
    assert len(results) == 1


def test_fusing_can_be_turned_off():
    assert [kernel.schedule for kernel in build().kernels] == ["attention"]
    with PassContext().set_use_attention(False):
        assert "rows" in [kernel.schedule for kernel in build().kernels]


def test_a_head_too_long_for_the_stack_is_not_fused():
    """Attention between channels has a head as long as the image has pixels."""
    x, array = symbol([3, 1 << 20]), np.random.randn(3, 1 << 20).astype(np.float32) / 1024
    compiled = trace_from(ops.attention(x, x.transpose(), x[:, :4]), x).build()
    weights = np.exp(array.astype(float) @ array.T)
    np.testing.assert_allclose(compiled(array).numpy(), weights @ array[:, :4] / weights.sum(1)[:, None], atol=1e-6)
