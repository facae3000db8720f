"""GELU and layer normalisation, from their pieces."""

import math

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import asarray, optimize
from tests.support.graphs import assert_same_results, names, trace, weight

SLOPE = math.sqrt(2 / math.pi)

GATES = {
    "erf, divided": lambda x: ops.erf(x / math.sqrt(2)) + 1,
    "erf, multiplied": lambda x: 1 + ops.erf(0.7071 * x),
    "tanh, pow": lambda x: 1 + ops.tanh(SLOPE * (x + 0.044715 * x**3)),
    "tanh, cube": lambda x: ops.tanh((x * (x * x) * 0.044715 + x) * SLOPE) + 1,
    "tanh, left to right": lambda x: 1 + ops.tanh(SLOPE * (x + 0.044715 * x * x * x)),
    "tanh, factored": lambda x: 1 + ops.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)),
    "tanh, factored square": lambda x: 1 + ops.tanh(x * SLOPE * (x * x * 0.044715 + 1)),
}
PRODUCTS = {
    "half last": lambda x, gate: x * gate * 0.5,
    "half first": lambda x, gate: 0.5 * x * gate,
    "half gate": lambda x, gate: 0.5 * gate * x,
    "divided last": lambda x, gate: gate * x / 2,
    "divided first": lambda x, gate: gate * (x / 2),
    "divided gate": lambda x, gate: x * (gate / 2),
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("gate", GATES)
def test_gelu(gate, product):
    graph = trace(lambda x: PRODUCTS[product](x, GATES[gate](x)), ["n"])
    optimized = optimize(graph)
    assert [(op.name, op.attrs) for op in optimized.nodes] == [("Gelu", {"approximate": "tanh" in gate})]
    assert_same_results(graph, optimized, [*np.linspace(-6, 6, 49), np.nan, np.inf, -np.inf], tolerance=1e-5)


def gelu(x, root=2**0.5, one=1, half=0.5, inner=None):
    return x * (ops.erf((x if inner is None else inner) / root) + one) * half


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_gelu_with_constants_rounded_to_other_types(dtype):
    assert names(optimize(trace(gelu, [4], dtype=dtype))) == ["Gelu"]


def test_gelu_with_a_constant_that_the_model_computes():
    assert names(optimize(trace(lambda x: gelu(x, root=ops.sqrt(ops.full([1], 2.0))), [4]))) == ["Gelu"]


@pytest.mark.parametrize(
    ("program", "dtype"),
    [
        (lambda x: gelu(x, root=1.415), "float32"),
        (lambda x: gelu(x, root=1.4142), "float64"),
        (lambda x: gelu(x, one=1.00001), "float32"),
        (lambda x: gelu(x, half=0.25), "float32"),
        (lambda x: gelu(x, half=asarray([0.5, 0.5, 0.5, 0.25])), "float32"),
        (lambda x: gelu(x, half=asarray([[0.5], [0.5]])), "float32"),
        (lambda x: gelu(x, half=asarray(0.5, dtype="float64")), "float32"),
        (lambda x: gelu(x, inner=-x), "float32"),
        (lambda x: x * (ops.erf(2**0.5 / x) + 1) * 0.5, "float32"),
        (lambda x: x * (ops.tanh(x / 2**0.5) + 1) * 0.5, "float32"),
        (lambda x: x * (1 + ops.tanh(SLOPE * (x + 0.044715 * x**2))) * 0.5, "float32"),
        (lambda x: [gate := GATES["erf, divided"](x), x * gate * 0.5], "float32"),
        (gelu, "int32"),
    ],
)
def test_near_misses_of_gelu(program, dtype):
    graph = trace(program, [4], dtype=dtype)
    optimized = optimize(graph)
    assert "Gelu" not in names(optimized)
    assert_same_results(graph, optimized, tolerance=1e-6)


VARIANCES = {
    "pow": lambda x, centred, dims: (centred**2).mean(dims, True),
    "multiply": lambda x, centred, dims: (centred * centred).mean(dims, True),
    "square": lambda x, centred, dims: ops.square(centred).mean(dims, True),
    "centred again": lambda x, centred, dims: ((x - x.mean(dims, True)) ** 2).mean(dims, True),
    "centred thrice": lambda x, centred, dims: ((x - x.mean(dims, True)) * (x - x.mean(dims, True))).mean(dims, True),
    "var": lambda x, centred, dims: ops.var(x, dims, True),
}
SCALINGS = {
    "sqrt": lambda centred, spread: centred / ops.sqrt(spread),
    "rsqrt": lambda centred, spread: ops.rsqrt(spread) * centred,
    "reciprocal": lambda centred, spread: centred * ops.reciprocal(ops.sqrt(spread)),
    "one over": lambda centred, spread: centred * (1 / ops.sqrt(spread)),
    "pow": lambda centred, spread: centred * spread**-0.5,
}


@pytest.mark.parametrize("dims", [[-1], [2, 1]], ids=str)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("variance", VARIANCES)
def test_layer_norm(variance, scaling, dims):
    def program(x):
        centred = x - x.mean(dims, True)
        return SCALINGS[scaling](centred, 0.25 + VARIANCES[variance](x, centred, dims)) * weight(12) + weight(12)

    graph = trace(program, ["batch", "n", 12])
    optimized = optimize(graph)
    assert names(optimized) == ["LayerNorm", "Multiply", "Add"]
    assert optimized.nodes[0].attrs == {"num_last_dims": len(dims), "epsilon": 0.25}
    assert_same_results(graph, optimized, tolerance=1e-5)


def layer_norm(x, dims=-1, keep=True, power=2, epsilon=1e-5, variance_dims=None, variance_keep=True):
    centred = x - x.mean(dims, keep)
    return centred / ops.sqrt(
        (centred**power).mean(dims if variance_dims is None else variance_dims, variance_keep) + epsilon
    )


@pytest.mark.parametrize(
    ("program", "dtype"),
    [
        (lambda x: layer_norm(x, dims=0), "float32"),
        (lambda x: layer_norm(x, dims=[]), "float32"),
        (lambda x: layer_norm(x, variance_dims=0), "float32"),
        (lambda x: layer_norm(x, variance_dims=[0, 1]), "float32"),
        (lambda x: layer_norm(x, keep=False), "float32"),
        (lambda x: layer_norm(x, variance_keep=False), "float32"),
        (lambda x: layer_norm(x, power=4), "float32"),
        (lambda x: layer_norm(x, epsilon=asarray([0.1, 0.2, 0.3, 0.4])), "float32"),
        (lambda x: layer_norm(x, epsilon=asarray([[[0.1]]])), "float32"),
        (lambda x: layer_norm(x, epsilon=ops.abs(x)), "float32"),
        (lambda x: (x - x.mean(1, True)) / (ops.sqrt(ops.var(x, 1, True)) + 0.1), "float32"),
        (lambda x: (x - x.mean(1, True)) / ops.sqrt(ops.var(x, 1, True, correction=1) + 0.1), "float32"),
        (lambda x: (x.mean(1, True) - x) / ops.sqrt(ops.var(x, 1, True) + 0.1), "float32"),
        (lambda x: x / ops.sqrt((x * x).mean(1, True) + 0.1), "float32"),
        (lambda x: [layer_norm(x), x.mean(1, True)], "float32"),
        (layer_norm, "int32"),
    ],
)
def test_near_misses_of_layer_norm(program, dtype):
    graph = trace(program, [4, 4], dtype=dtype)
    optimized = optimize(graph)
    assert "LayerNorm" not in names(optimized)
    assert_same_results(graph, optimized, tolerance=1e-6)


def test_the_program_that_the_near_misses_vary_is_recognized():
    assert names(optimize(trace(layer_norm, [4, 4]))) == ["LayerNorm"]


@pytest.mark.parametrize(("peak_axes", "sum_axes"), [([0], [0]), ([1], [1]), ([0], [1]), ([0, 1], [0, 1])])
def test_log_softmax_along_one_axis(peak_axes, sum_axes):
    def pieces(x):
        shifted = x - ops.max(x, peak_axes, True)
        return shifted - ops.log(ops.sum(ops.exp(shifted), sum_axes, True))

    graph = trace(pieces, [2, 3])
    optimized = optimize(graph)
    assert (names(optimized) == ["LogSoftmax"]) == (peak_axes == sum_axes and len(sum_axes) == 1)
    assert_same_results(graph, optimized, [[1, -2, 0.5], [3, -np.inf, 3]], tolerance=1e-5)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x * ops.rsqrt(ops.mean(x**2, -1, True) + 1e-6),
        lambda x: (1 / ops.sqrt(ops.mean(x * x, -1, True) + 1e-6)) * x,
    ],
)
def test_rms_norm(program):
    graph = trace(program, ["n", 5])
    optimized = optimize(graph)
    assert names(optimized) == ["RmsNorm"]
    assert_same_results(graph, optimized, np.random.randn(3, 5), tolerance=1e-6)
