"""The operators that write by index, read along lines, sort, and locate maxima."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import hidet_ops as ops
from hidet_core import HidetIndexError, HidetValueError, asarray, symbol
from hidet_ops.sorting import ArgsortRowsOp
from tests.support.operators import built, check_operator, family, on_torch, randn


def _assigned(x, key, updates):
    y = x.copy()
    y[key] = updates
    return y


def _combined(ufunc):
    def reference(x, indices, updates):
        y = x.copy()
        ufunc.at(y, (np.arange(len(x))[:, None], indices), updates)
        return y

    return reference


def test_scatters_with_repeated_and_negative_indices():
    reductions = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
    cases = {
        "last wins": (
            lambda x, i, u: ops.scatter(x, i, u, 1),
            lambda x, i, u: _assigned(x, (np.arange(len(x))[:, None], i), u),
        ),
        "whole columns": (
            lambda x, i, u: ops.scatter(x, i[0, None], u, -1),
            lambda x, i, u: _assigned(x, (slice(None), i[0]), u),
        ),
        "slice": (
            lambda x, i, u: ops.slice_scatter(x, u[:, 0].unsqueeze(1), 1, -4, None, 2),
            lambda x, i, u: _assigned(x, np.s_[:, -4::2], u[:, :1]),
        ),
    }
    for kind, ufunc in reductions.items():
        cases[kind] = (lambda x, i, u, kind=kind: ops.scatter(x, i, u, 1, kind), _combined(ufunc))
    arrays = randn(2, 5), np.array([[4, -1, 0], [2, 2, -5]]), randn(2, 3)
    more = [(randn(1, 3), np.array([[1]]), randn(1, 1))]
    check_operator(*family(cases), *arrays, shapes=[["r", "n"], ["r", "k"], ["r", "k"]], more=more)


def test_a_scatter_with_no_indices_changes_nothing():
    arrays = randn(3), np.zeros(0, np.int64), randn(0)
    check_operator(lambda *a: [ops.scatter(*a), ops.scatter(*a, 0, "max")], lambda x, *_: [x, x], *arrays)


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_raises(index):
    x, indices = symbol([3]), symbol([1], "int64")
    for fn in lambda x, i: ops.scatter(x, i, x[:1]), lambda x, i: ops.scatter(x, i, x[:1], 0, "sum"):
        with pytest.raises(HidetIndexError):
            built(fn, x, indices)(randn(3), np.array([index]))


def test_points_lines_and_running_products():
    cases = {
        "points": (
            lambda x, i: ops.take_points(x, [i.unsqueeze(1), i], 1),
            lambda x, i: x[:, i[:, None], i],
        ),
        "diagonal": (
            lambda x, i: ops.restride(x, [x.shape[0], 3], [0, 0, 1], [[(0, 1)], [(1, 1)], [(1, 1)]]),
            lambda x, i: x.diagonal(1, 1, 2),
        ),
        "windows, backwards": (
            lambda x, i: ops.restride(x[0, 0], [2, 3], [3], [[(0, -1), (1, -1)]]),
            lambda x, i: np.stack([x[0, 0, :0:-1], x[0, 0, 2::-1]]),
        ),
        "cumprod": (lambda x, i: ops.cumprod(x, 1), lambda x, i: x.cumprod(1)),
    }
    check_operator(*family(cases), randn(2, 3, 4), np.array([-1, 0]), shapes=[["n", 3, 4], ["k"]])


def test_argsort_is_stable_and_puts_nan_last():
    x = np.random.randint(0, 4, (2, 19)).astype(np.float32)
    x[0, [3, 7]], x[1, 2] = np.nan, np.inf
    check_operator(
        lambda x: [ops.argsort(x), ops.argsort(x, 1, descending=True), ops.argsort(x, 0)],
        on_torch(
            lambda x: [
                torch.argsort(x, dim=d, descending=down, stable=True) for d, down in [(1, False), (1, True), (0, False)]
            ]
        ),
        x,
        shapes=[[2, "n"]],
    )


def test_top_k_and_the_order_of_rows():
    def reference(x):
        order = np.argsort(-x, 1, kind="stable")[:, :3]
        return [np.take_along_axis(x, order, 1), order, np.lexsort(x.T[::-1])]

    arrays = [(np.random.randint(0, 3, shape).astype(np.int32),) for shape in [(37, 4), (0, 3), (2, 70)]]
    check_operator(
        lambda x: [*ops.topk(x, 3), ArgsortRowsOp(x).outputs[0]],
        reference,
        *arrays[0],
        shapes=[["m", "n"]],
        more=arrays[1:],
    )


def test_scattered_points_keep_their_order():
    def reference(x, i, u):
        total = x.copy()
        np.add.at(total, (slice(None), i, i[::-1]), u[:, :, 0])
        return [_assigned(x, i, u[0, :, :, None]), total]

    check_operator(
        lambda x, i, u: [
            ops.scatter_points(x, [i], u[0].unsqueeze(2)),
            ops.scatter_points(x, [i, i[::-1]], u[:, :, 0], 1, "sum"),
        ],
        reference,
        randn(3, 4, 11),
        np.array([2, -1, 0, 2]),
        randn(3, 4, 4),
        shapes=[[3, 4, "n"], ["k"], [3, "k", 4]],
    )


def test_where_pools_find_their_maxima():
    x = np.random.randint(0, 3, (1, 2, 7, 6)).astype(np.float32)
    x[0, 0, 0, :2], x[0, 1, :3] = np.nan, -np.inf
    check_operator(
        lambda x: [ops.max_pool_indices(x, 3, 2, 1, True), ops.adaptive_max_pool_indices(x, (3, 4))],
        on_torch(
            lambda x: [
                functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)[1],
                functional.adaptive_max_pool2d(x, (3, 4), return_indices=True)[1],
            ]
        ),
        x,
    )


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, i: ops.scatter(x, i, x), "must broadcast to"),
        (lambda x, i: ops.scatter(x[0], i, x[0], 0, "mean"), "reduction must be one of"),
        (lambda x, i: ops.slice_scatter(x, x, step=0), "must be positive"),
        (lambda x, i: ops.take_points(x, [i, i], 1), "cannot take 2 indices"),
        (lambda x, i: ops.restride(x, [3], [0, 0], [[(0, 1)], [(0, 1)]]), "must lie within"),
    ],
)
def test_mistakes(fn, message):
    with pytest.raises((HidetValueError, HidetIndexError), match=message):
        fn(asarray(randn(2, 3)), asarray([0, 1, 1]))
