"""Convolutions and pools."""

import itertools

import numpy as np
import pytest
import torch.nn.functional as F

import hidet_ops as ops
from hidet_core import HidetTypeError, HidetValueError, asarray, from_numpy, symbol
from hidet_core.ir import Call, Reduce, walk
from tests.support.operators import built, check_operator, family, on_torch, randn


def check_against_torch(cases, *arrays, **options):
    fn, reference = family(cases)
    check_operator(fn, on_torch(reference), *arrays, **options)


def test_conv2d():
    cases = {
        "plain": (ops.conv2d, F.conv2d),
        "strided": (
            lambda x, w: ops.conv2d(x, w, (2, 1), (1, 2), 1, (1, 2)),
            lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2)),
        ),
        "grouped": (
            lambda x, w: ops.conv2d(x, w[:, :2], groups=2, padding=1),
            lambda x, w: F.conv2d(x, w[:, :2], groups=2, padding=1),
        ),
        "depthwise": (lambda x, w: ops.conv2d(x, w[:4, :1], groups=4), lambda x, w: F.conv2d(x, w[:4, :1], groups=4)),
        "lopsided": (
            lambda x, w: ops.conv2d(x, w, padding=(0, 1, 2, 0)),
            lambda x, w: F.conv2d(F.pad(x, (1, 0, 0, 2)), w),
        ),
        "same": (
            lambda x, w: ops.conv2d(x, w, 2, padding=(x.shape[2] % 2, 0, 1, 0)),
            lambda x, w: F.conv2d(F.pad(x, (0, 0, x.shape[2] % 2, 1)), w, stride=2),
        ),
    }
    w = randn(6, 4, 3, 2)
    check_against_torch(
        cases,
        randn(2, 4, 7, 6),
        w,
        shapes=[("n", 4, "h", "w"), w.shape],
        more=[(randn(1, 4, 4, 2), w), (randn(0, 4, 3, 3), w)],
    )


def test_other_ranks():
    cases = {
        "conv1d": (
            lambda x, w: ops.conv1d(x[..., 0, 0], w[..., 0, 0], 2, padding=1),
            lambda x, w: F.conv1d(x[..., 0, 0], w[..., 0, 0], None, 2, 1),
        ),
        "conv3d": (lambda x, w: ops.conv3d(x, w, padding=(1, 0, 1)), lambda x, w: F.conv3d(x, w, padding=(1, 0, 1))),
        "transpose1d": (
            lambda x, w: ops.conv1d_transpose(x[..., 0, 0], w[..., 0, 0], 2, 1),
            lambda x, w: F.conv_transpose1d(x[..., 0, 0], w[..., 0, 0], None, 2, 1),
        ),
        "transpose3d": (lambda x, w: ops.conv3d_transpose(x, w, 2, 0), lambda x, w: F.conv_transpose3d(x, w, None, 2)),
        "max3d": (lambda x, w: ops.max_pool3d(x, 2, 2, 1), lambda x, w: F.max_pool3d(x, 2, 2, 1)),
        "avg3d": (lambda x, w: ops.avg_pool3d(x, 2, 1, 1), lambda x, w: F.avg_pool3d(x, 2, 1, 1)),
        "adaptive3d": (lambda x, w: ops.adaptive_avg_pool3d(x, 2), lambda x, w: F.adaptive_avg_pool3d(x, 2)),
    }
    check_against_torch(cases, randn(1, 2, 5, 4, 3), randn(2, 2, 3, 2, 2))


def test_conv2d_transpose():
    def case(*settings):
        stride, padding, groups, extra, dilation = settings
        return (
            lambda x, w: ops.conv_transpose(x, w, *settings),
            lambda x, w: F.conv_transpose2d(x, w, None, stride, padding, extra, groups, dilation),
        )

    cases = {
        settings: case(*settings) for settings in [(1, 0, 1, 0, 1), ((3, 2), (1, 0), 2, (2, 1), 1), (2, 1, 4, 0, 2)]
    }
    w = randn(4, 3, 3, 2)
    check_against_torch(
        cases, randn(2, 4, 4, 3), w, shapes=[("n", 4, "h", "w"), w.shape], more=[(randn(1, 4, 1, 1), w)]
    )


def test_pools():
    cases = {
        "max": (lambda x: ops.max_pool2d(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
        "max_ceil": (lambda x: ops.max_pool2d(x, 2, 2, 1, True), lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True)),
        "dilated": (lambda x: ops.max_pool(x, 2, 1, 1, dilations=2), lambda x: F.max_pool2d(x, 2, 1, 1, 2)),
        "integer": (
            lambda x: ops.max_pool2d((x > 0).astype("int8") - 5, 3, 2, 1),
            lambda x: F.max_pool2d((x > 0).char() - 5, 3, 2, 1),
        ),
        "avg": (lambda x: ops.avg_pool2d(x, (3, 2), 2, (1, 0)), lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0))),
        "avg_ceil": (lambda x: ops.avg_pool2d(x, 3, 2, 1, True), lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
        "avg_inside": (
            lambda x: ops.avg_pool(x, 3, 2, 1, True, False),
            lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        ),
        "adaptive": (lambda x: ops.adaptive_avg_pool2d(x, (3, 4)), lambda x: F.adaptive_avg_pool2d(x, (3, 4))),
        "global": (lambda x: ops.adaptive_avg_pool2d(x, 1), lambda x: F.adaptive_avg_pool2d(x, 1)),
    }
    x = randn(2, 3, 7, 6) - 1
    x[0, 0, 3, 3] = np.nan
    check_against_torch(cases, x, shapes=[("n", 3, "h", "w")], more=[[randn(1, 3, 1, 2)]])


def test_every_small_window_agrees_with_torch():
    for size, kernel, stride, padding, ceil in itertools.product(
        range(3, 7), (1, 2, 3), (1, 2, 3), (0, 1), (False, True)
    ):
        x, settings = from_numpy(randn(1, 1, size)), (kernel, stride, min(padding, kernel // 2))
        pairs = [(ops.max_pool1d(x, *settings, ceil), F.max_pool1d(x.torch(), *settings, ceil_mode=ceil))]
        pairs += [
            (ops.avg_pool(x, *settings, ceil, pad), F.avg_pool1d(x.torch(), *settings, ceil, pad))
            for pad in (False, True)
        ]
        for found, expected in pairs:
            np.testing.assert_allclose(
                found.numpy(), expected, atol=1e-6, strict=True, err_msg=f"{size, settings, ceil}"
            )


def test_every_small_adaptive_pool_agrees_with_torch():
    for size, bins in itertools.product(range(1, 10), repeat=2):
        x = from_numpy(randn(1, 1, size))
        np.testing.assert_allclose(
            ops.adaptive_avg_pool1d(x, bins).numpy(), F.adaptive_avg_pool1d(x.torch(), bins), atol=1e-6
        )


def test_a_dilated_average_counts_only_the_taps_on_elements():
    x = asarray([[[1.0, 2.0, 4.0, 8.0]]])
    assert ops.avg_pool(x, 2, 1, (1, 2), count_include_pad=False, dilations=2).tolist() == [[[2, 2.5, 5, 4, 8]]]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: ops.conv2d(x, symbol([2, 3, 3, 3]), 2),
        lambda x: ops.max_pool2d(x, 3, 2, 0),
        lambda x: ops.avg_pool2d(x, 3, 2, 0),
        lambda x: ops.adaptive_avg_pool2d(x, 1),
    ],
)
def test_a_window_without_padding_is_one_reduction_with_no_condition(make):
    (stage,) = make(symbol(["n", 3, "h", "w"])).op.task.stages.values()
    nodes = list(walk(stage.value))
    assert sum(isinstance(node, Reduce) for node in nodes) == 1
    assert not any(isinstance(node, Call) and node.op == "cond" for node in nodes)


def test_attributes_are_in_normal_form():
    attrs = ops.conv2d(symbol([1, 2, 8, 8]), symbol([2, 2, 3, 3]), 2, padding=[1, 2]).op.attrs
    assert attrs == {"stride": (2, 2), "dilations": (1, 1), "padding": (1, 2, 1, 2), "groups": 1}


def test_a_window_that_does_not_fit_is_refused_on_entry():
    with pytest.raises(HidetValueError, match="spans 3 must fit"):
        built(lambda x: ops.max_pool1d(x, 3, 1, 0), symbol([1, 1, "n"]))(randn(1, 1, 2))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: ops.conv2d(x, symbol([2, 3, 1, 1])), HidetValueError, "needs 3 channels, not 4"),
        (lambda x: ops.conv2d(x, symbol([3, 2, 1, 1]), groups=2), HidetValueError, "3 channels must divide into 2"),
        (lambda x: ops.conv2d(x, symbol([2, 4, 1])), HidetValueError, "weight of rank 4"),
        (lambda x: ops.conv1d(x, x), HidetValueError, "conv1d needs a tensor of rank 3"),
        (lambda x: ops.conv2d(x, x, stride=0), HidetValueError, "stride must be positive"),
        (lambda x: ops.conv2d(x, x, padding=(1, 1, 1)), HidetValueError, "one number, 2 or 4"),
        (lambda x: ops.conv2d(x, x, padding=-1), HidetValueError, "cannot be negative"),
        (lambda x: ops.conv2d_transpose(x, x, 1, 0), HidetValueError, "needs 1 channels, not 4"),
        (lambda x: ops.max_pool2d(x, 6, 1, 0), HidetValueError, "spans 6 must fit in the padded size 5"),
        (lambda x: ops.max_pool(x[0, 0], 1), HidetValueError, "batch, channels"),
        (lambda x: ops.avg_pool(x.astype("int8"), 1), HidetTypeError, "floating-point"),
        (lambda x: ops.adaptive_avg_pool2d(x, 0), HidetValueError, "must be positive"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make(symbol([1, 4, 5, 5]))
