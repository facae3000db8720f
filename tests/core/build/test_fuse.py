import functools
import random

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import asarray, compute, optimize, recording, symbol, trace_from
from hidet_core.ir import if_then_else, primitives
from tests.support.fenced import fenced
from tests.support.kernels import defined


def weight(*shape):
    return asarray(np.random.randn(*shape).astype(np.float32))


def kernels(fn, *shapes):
    """The names of the kernels, once their results have been checked against NumPy's."""
    inputs = [symbol(shape) for shape in shapes]
    with recording():
        graph = trace_from(fn(*inputs), inputs)
    compiled, tensors = graph.build(), [weight(*shape) for shape in shapes]
    expected = fn(*tensors)
    for found, wanted in zip(
        compiled.run_async(tensors), expected if isinstance(expected, list) else [expected], strict=True
    ):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-5, strict=True)
    return [kernel.name for kernel in compiled.kernels]


W = weight(8, 8)


def test_a_strangers_operator_fuses_into_matmul():
    def cube(x):
        return defined(lambda a: [compute("y", a.shape, lambda i, j: a[i, j] * a[i, j] * a[i, j])], x)[0]

    x = symbol([5, 8])
    compiled, array = trace_from(cube(x @ W), x).build(), weight(5, 8).numpy()
    np.testing.assert_allclose(compiled(array).numpy(), (array @ W.numpy()) ** 3, rtol=1e-4)
    assert [kernel.name for kernel in compiled.kernels] == ["matmul_test"]


def test_an_epilogue_may_have_several_outputs_and_branches():
    def fn(x):
        y = x @ W
        z = ops.relu(y + 1)
        return [z - y, z, ops.transpose(y)]

    assert kernels(fn, [5, 8]) == ["matmul_add_relu_subtract_transpose"]


def test_only_one_to_one_readers_join_an_epilogue():
    assert kernels(lambda x: (x @ W)[1:], [5, 8]) == ["matmul", "slice"]
    assert kernels(lambda x, y: x @ W + y, [1, 8], [5, 8]) == ["matmul", "add"]
    assert kernels(lambda x: (y := x @ W) + ops.transpose(y), [8, 8]) == ["matmul", "transpose_add"]


def test_a_residual_joins_the_later_anchor():
    assert kernels(lambda x: ops.relu((y := x @ W) + y @ W), [5, 8]) == ["matmul", "matmul_add_relu"]


def test_nothing_costly_is_computed_twice():
    assert kernels(lambda x: ops.sum(ops.exp(x), [1]), [5, 8]) == ["exp_sum"]
    assert kernels(lambda x, y: ops.exp(x) + y, [8], [50, 8]) == ["exp", "add"]
    assert kernels(lambda x: (y := ops.exp(x))[1:] - y[:-1], [9]) == ["exp", "slice_subtract"]
    assert kernels(lambda x: ops.sigmoid(y := ops.exp(x)) * y, [9]) == ["exp_sigmoid_multiply"]
    assert kernels(lambda x: [ops.sum(y := ops.exp(x), [0]), ops.max(y, [0])], [9]) == ["exp", "sum", "max"]


def test_a_reshape_costs_nothing():
    assert kernels(lambda x: ops.reshape(ops.reshape(x, [5, 8]) @ W, [10, 4]), [40]) == ["matmul"]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def fn(x):
        for _ in range(600):
            x = ops.sin(x) + x * 0.001
        return x

    assert 20 < len(kernels(fn, [3])) < 100


def random_graph(rng):
    """Shapes are [n, a, b], in any order, where n is symbolic."""
    x = symbol(["n", 6, 16])
    pool = [x]

    def alike(y):
        return rng.choice([z for z in pool if z.shape == y.shape])

    def fixed_axis(y):
        return rng.choice([axis for axis, size in enumerate(y.shape) if isinstance(size, int)])

    def regroup(y):
        first = rng.randrange(2)
        a, b = y.shape[first : first + 2]
        return ops.reshape(y, [*y.shape[:first], b, a, *y.shape[first + 2 :]])

    def project(y):
        return y @ (weight(y.shape[-1], rng.choice([6, 16, 20])) / 4) if isinstance(y.shape[-1], int) else -y

    def convolve(y):
        return ops.conv(y, weight(6, y.shape[1], 3) / 4, padding=1) if isinstance(y.shape[1], int) else abs(y)

    moves = [
        ops.tanh,
        ops.relu,
        lambda y: y + alike(y),
        lambda y: y * ops.sigmoid(alike(y)),
        lambda y: y - ops.mean(alike(y), [rng.randrange(3)], keep_dim=True),
        lambda y: ops.maximum(y, ops.max(alike(y), [fixed_axis(y)], keep_dim=True) * 0.5),
        lambda y: y + weight(*(size if isinstance(size, int) else 1 for size in y.shape)),
        lambda y: ops.transpose(y, rng.sample(range(3), 3)),
        lambda y: ops.softmax(y, rng.randrange(3)),
        lambda y: ops.layer_norm(y, 2),
        lambda y: ops.concat([y, alike(y)], rng.randrange(3)),
        lambda y: ops.strided_slice(y, [0], [1000], [fixed_axis(y)], [2]),
        lambda y: ops.pad(y, [rng.randrange(2) for _ in range(6)]),
        lambda y: ops.tanh(y @ ops.transpose(alike(y), [0, 2, 1]) * 0.1) @ y * 0.1,
        regroup,
        project,
        project,
        convolve,
    ]
    with recording():
        for _ in range(14):
            pool.append(rng.choice(moves)(rng.choice(pool[-3:])))
    return trace_from([pool[-1], *rng.sample(pool, 2)], x)


def check_random_graph(seed):
    graph = random_graph(random.Random(seed))
    compiled = optimize(graph).build()
    for n in 1, 3, 17:
        x = asarray(fenced(weight(n, 6, 16).numpy()))
        expected = graph._replay([x], {graph.inputs[0].shape[0]: n})
        for found, wanted in zip(compiled(x), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-3, 1e-3, strict=True, err_msg=str(graph))


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed):
    check_random_graph(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4, 200))
def test_many_random_graphs(seed):
    check_random_graph(seed)


def test_fusion_does_not_change_how_integers_overflow():
    def fn(x):
        hashed = (ops.arange(x.shape[0], dtype="int64") * 6364136223846793005 + 1442695040888963407) % 1000
        squared = total = ops.sum(x, [1])
        for _ in range(12):
            squared = squared * squared + squared
        return [total * 4 // 4, total // -2, hashed, squared]

    x, array = symbol(["n", 2], "int64"), np.array([[2**62, 1], [0, 3], [-(2**63), 0], [5, 6], [7, 8]])
    for found, wanted in zip(trace_from(fn(x), x).build()(array), fn(asarray(array)), strict=True):
        assert found.tolist() == wanted.tolist()


def test_a_product_is_rounded_before_the_next_operator_sees_it():
    a, b, array = symbol([37]), symbol([37]), weight(37)
    assert not trace_from(ops.sqrt(a * a - b * b), [a, b]).build()(array, array).numpy().any()


def source_size(fn, *inputs):
    compiled = trace_from(fn(*inputs), list(inputs)).build()
    return sum(len(file.read_text().split()) for file in compiled.source_dir.glob("*.c"))


def test_source_grows_linearly_with_chains_of_choices_and_with_wide_concatenations():
    def lazily(c, y):
        def define(c, y):
            return [compute("z", y.shape, lambda i, j: if_then_else(c[i, 0], primitives.tanh(y[i, j]), y[i, j]))]

        return defined(define, c, y)[0]

    for step in lazily, lambda c, y: ops.where(c, ops.tanh(y), y):
        sizes = [
            source_size(
                lambda x, c, n=n, step=step: functools.reduce(lambda y, _: step(c, y), range(n), x @ W),
                symbol([4, 8]),
                symbol([4, 1], "bool"),
            )
            for n in (6, 12)
        ]
        assert sizes[1] < 2 * sizes[0]
    sizes = [source_size(lambda *x: ops.concat(x, 1), *(symbol([2, 3]) for _ in range(n))) for n in (16, 64)]
    assert sizes[1] < 5 * sizes[0]
