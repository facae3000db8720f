"""Tensor's operators and methods, at once on concrete tensors and through a trace on symbolic ones."""

import operator

import numpy as np
import pytest

from hidet import symbol_like
from hidet_core import HidetTypeError, HidetValueError, UnsupportedError, asarray, symbol, trace_from

LEFT, RIGHT = np.array([[-7, 2, 9], [4, -1, 3]], np.int32), np.array([2, 3, 1], np.int32)
BINARY = ["add", "sub", "mul", "floordiv", "mod", "pow", "and_", "or_", "xor", "lt", "le", "gt", "ge"]


def check(function, array, expected):
    x = asarray(array)
    stand_in = symbol_like(x)
    eager, traced = function(x), function(stand_in)
    assert (eager.is_symbolic(), traced.is_symbolic()) == (False, True)
    np.testing.assert_allclose(eager.numpy(), expected, rtol=1e-6, strict=True)
    np.testing.assert_allclose(trace_from(traced, stand_in)(x).numpy(), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", BINARY)
def test_binary_operators_on_tensors_and_numbers(name):
    apply = getattr(operator, name)
    check(lambda x: apply(x, asarray(RIGHT)), LEFT, apply(LEFT, RIGHT))
    check(lambda x: apply(x, 3), LEFT, apply(LEFT, 3))
    check(lambda x: apply(5, x), RIGHT, apply(5, RIGHT))


@pytest.mark.parametrize(
    ("ours", "numpy"),
    [
        (lambda x: 2 / +x, None),
        (lambda x: abs(-x) / 4, None),
        (lambda x: ~(x < 0), None),
        (lambda x: np.float32(2) * x, None),
        (lambda x: x[1, ::-1], None),
        (lambda x: x[..., None, -1], None),
        (lambda x: x.reshape([-1, 2]), None),
        (lambda x: x.astype("int8") << 2 >> 1, None),
        (lambda x: x @ x.transpose(), None),
        (lambda x: x.unsqueeze(0).transpose(0, -1), lambda x: x[None].swapaxes(0, -1)),
        (lambda x: x.unsqueeze(0).transpose([1, 2, 0]).squeeze(2), lambda x: x),
        (lambda x: x.unsqueeze(0).transpose(2, 0, 1), lambda x: x[None].transpose(2, 0, 1)),
        (lambda x: x[:, :1].expand(4, -1, 5), lambda x: np.broadcast_to(x[:, :1], (4, 2, 5))),
        (lambda x: x.expand([1, 2, 3]), lambda x: x[None]),
        (lambda x: x.sum(0), None),
        (lambda x: x.mean([0, 1], keep_dim=True), lambda x: x.mean(keepdims=True)),
        (lambda x: x.to("float64", "cpu").cpu(), lambda x: x.astype(np.float64)),
    ],
)
def test_methods(ours, numpy):
    array = LEFT.astype(np.float32)
    check(ours, array, (numpy or ours)(array))


def test_equality_is_identity():
    x, y = asarray([1.0]), asarray([1.0])
    assert (x == x, x == y, len({x, y, x})) == (True, False, 2)


def test_numbers_lengths_and_text():
    assert (int(asarray([[2.5]])), float(asarray(2)), bool(asarray(0))) == (2, 2.0, False)
    assert [row.tolist() for row in asarray(LEFT)] == LEFT.tolist()
    assert repr(asarray([1, 2])) == "Tensor(shape=(2,), dtype='int64', device='cpu')\n[1 2]"
    assert repr(symbol(["n"])) == "Tensor(shape=(n,), dtype='float32', device='cpu')"


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: symbol([1]).numpy(), HidetValueError, "has no values"),
        (lambda: symbol([1]).copy(), HidetValueError, "has no values"),
        (lambda: bool(symbol([]) > 0), HidetValueError, "has no values"),
        (lambda: asarray([1, 2]).item(), HidetValueError, "one element"),
        (lambda: len(symbol(["n"])), HidetTypeError, "no fixed length"),
        (lambda: list(asarray(1)), HidetTypeError, "no fixed length"),
        (lambda: operator.setitem(asarray([1]), 0, 2), HidetTypeError, "immutable"),
        (lambda: symbol([2, 3]).transpose(0, 2), HidetValueError, "cannot swap"),
        (lambda: symbol([2], device="cuda").cpu(), UnsupportedError, "one device"),
    ],
)
def test_errors(use, error, message):
    with pytest.raises(error, match=message):
        use()
