import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import Target, asarray, option, symbol, trace_from
from hidet_cpu_schedules.microkernel import register_tile


def weight(*shape):
    return asarray(np.random.randn(*shape).astype(np.float32))


def test_all_sizes_symbolic(against_generic):
    sizes = [dict(zip("mkn", row, strict=True)) for row in np.random.randint(1, [30, 300, 140], (25, 3)).tolist()]
    sizes += [{"m": 400, "k": 70, "n": 5}, *({"m": 3, "k": 4, "n": 5, name: n} for name in "mkn" for n in (0, 1))]
    with option.context():
        option.num_threads(3)
        compiled = against_generic(ops.matmul, [["m", "k"], ["k", "n"]], sizes)
    assert [(k.name, k.provider) for k in compiled.kernels] == [("pack", "cpu_schedules"), ("matmul", "cpu_schedules")]


def test_weights_are_packed_before_the_run_and_epilogues_fused(against_generic):
    def layers(x):
        return [ops.gelu(x @ ops.transpose(weight(n, 150)) + weight(n)) for n in (2, 17, 48, 64, 100)]

    compiled = against_generic(
        layers, [["b", "s", 150]], [{"b": b, "s": s} for b, s in [(1, 1), (3, 7), (2, 130), (0, 4)]]
    )
    assert [kernel.name for kernel in compiled.kernels] == ["matmul_add_gelu"] * 5


def test_batches_broadcasts_and_vectors(against_generic):
    pairs = [
        ([2, 3, 7, 9], [2, 3, 9, 20]),
        ([2, 1, 7, 9], [3, 9, 20]),
        ([2, 3, 13, 9], [2, 1, 9, 20]),
        ([7, 9], [4, 1, 9, 20]),
        ([9], [2, 9, 20]),
        ([2, 7, 9], [9]),
        ([49, 9], [9, 1]),
    ]
    against_generic(lambda *x: list(map(ops.matmul, x[::2], x[1::2])), [shape for pair in pairs for shape in pair])


def test_halves_are_summed_in_float32(against_generic):
    compiled = against_generic(ops.matmul, [[9, 2000], [2000, 20]], dtype="float16", tolerance=1e-3)
    assert compiled.kernels[-1].provider == "cpu_schedules"


def test_infinity_does_not_leak_from_the_padding_of_a_panel():
    x, w = symbol([2, 3]), weight(3, 5)
    array = np.array([[np.inf, 1, 2], [1, 2, 3]], np.float32)
    np.testing.assert_allclose(trace_from(x @ w, x).build()(array).numpy(), array @ w.numpy(), rtol=1e-5)


@pytest.mark.parametrize(
    ("width", "registers", "columns", "expected"),
    [
        (64, 32, 768, (6, 64)),
        (64, 32, 96, (8, 48)),
        (64, 32, 32, (8, 32)),
        (32, 16, 768, (6, 16)),
        (16, 32, 768, (6, 16)),
    ],
)
def test_the_tile_follows_from_the_registers(width, registers, columns, expected):
    tile = register_tile(
        Target(backend="cpu", arch="", vector_bytes=width, vector_registers=registers, caches=()), columns
    )
    assert (tile.rows, tile.width) == expected
