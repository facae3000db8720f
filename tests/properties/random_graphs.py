"""Random graphs, each grown together with the values that NumPy gives it at a few sizes.

Inputs are small multiples of 1/4, so much of the arithmetic is exact in any order, and must then agree exactly. Each
value has a `slack`, a bound on its rounding error. One with any slack feeds only operators that cannot magnify that.
"""

import math

import numpy as np
from attrs import frozen

import hidet_ops as ops
from hidet_core import Tensor, asarray, data_type, recording, symbol, trace_from
from hidet_core.ir import Symbol
from tests.support.operators import TOLERANCES

N, M = Symbol("n"), Symbol("m")
SIZES = [{N: 3, M: 18}, {N: 1, M: 1}, {N: 0, M: 5}, {N: 17, M: 2}]
DTYPES = ["float32"] * 5 + ["float64", "float16", "bfloat16", "int32", "int64", "int8", "uint8"]


@frozen(eq=False)
class Value:
    """`arrays` has one for each of `SIZES`."""

    tensor: Tensor
    arrays: list
    slack: float = 0.0


class Unsuited(Exception):
    """The step does not apply to the value that was picked."""


def require(condition):
    if not condition:
        raise Unsuited


def _largest(arrays):
    return max(np.abs(a[np.isfinite(a)].astype(float)).max(initial=0) for a in arrays)


def _is_exact(array, dtype):
    finite = array[np.isfinite(array)]
    return (finite.astype(dtype.numpy) == finite).all() and (finite * 256 % 1 == 0).all()


def apply(function, reference, *operands, gain=None, rounds=False):
    """`gain` is how much the operands' errors can grow; None admits only exact ones. `rounds` even on those."""
    inherited = sum(x.slack for x in operands)
    require(gain is not None or not inherited)
    y = function(*(x.tensor for x in operands))
    wide = [[a.astype(float if x.tensor.dtype.is_float() else np.int64) for a in x.arrays] for x in operands]
    with np.errstate(all="ignore"):
        results = [np.asarray(reference(*arrays)) for arrays in zip(*wide, strict=True)]
    require(max(result.size for result in results) <= 6000 and y.ndim <= 4)
    slack = 0.0
    if y.dtype.is_float():
        require((largest := _largest(results)) <= 2000)
        if inherited or rounds or not all(_is_exact(result, y.dtype) for result in results):
            slack = (gain or 0) * inherited + TOLERANCES[y.dtype.name] * max(largest, 1)
            require(slack <= 0.1 * max(largest, 1))
    return Value(y, [result.astype(y.dtype.numpy) for result in results], slack)


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _layer_norm(x):
    centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
    return centred / np.sqrt((centred**2).sum(-1, keepdims=True) / x.shape[-1] + 1e-5)


def _conv(x, w):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
    return sum(np.einsum("ncl,fc->nfl", padded[..., tap : tap + x.shape[-1]], w[..., tap]) for tap in range(3))


class Program:
    """Each method whose name starts with `add_` is a step: it makes a new value of `x`, and perhaps of others."""

    def __init__(self, rng, steps):
        self.rng, self.pick, self.inputs = rng, rng.choice, []
        self._numbers, self._finite = np.random.default_rng(rng.getrandbits(32)), rng.random() < 0.4
        shape = [self.pick([N, M, N, M, 1, 2, 3, 8]) for _ in range(rng.randint(1, 3))]
        self.values = [self.input(shape, self.pick(DTYPES))]
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("add_")] + [self.add_constant] * 2
        with recording():
            while len(self.values) <= steps:
                x = self.values[-1] if rng.random() < 0.7 else self.pick(self.values)
                try:
                    self.values.append(self.pick(kinds)(x))
                except Unsuited:
                    continue
        read = {x for value in self.values if value.tensor.op for x in value.tensor.op.inputs}
        self.outputs = [value for value in self.values if value.tensor not in read or rng.random() < 0.15]
        self.graph = trace_from([y.tensor for y in self.outputs], [x.tensor for x in self.inputs])

    def _array(self, shape, dtype, special):
        array = np.array(self._numbers.integers(-8, 9, shape) / (4 if dtype.is_float() else 1))
        for value in (np.nan, np.inf, -np.inf, -0.0) if special and dtype.is_float() else ():
            array[self._numbers.random(shape) < 0.02] = value
        return (array if dtype.is_float() else array.astype(np.int64)).astype(dtype.numpy)

    def input(self, shape, dtype):
        dtype = data_type(dtype)
        arrays = [self._array([sizes.get(n, n) for n in shape], dtype, not self._finite) for sizes in SIZES]
        self.inputs.append(Value(symbol(shape, dtype), arrays))
        return self.inputs[-1]

    def weight(self, shape, dtype):
        require(all(isinstance(size, int) for size in shape))
        array = self._array(shape, dtype, special=False)
        return Value(asarray(array), [array] * len(SIZES))

    def partner(self, x):
        """A value of `x`'s type that broadcasts to it: one that exists, a new input, or a weight."""
        shape, dtype = x.tensor.shape, x.tensor.dtype
        if self.rng.random() < 0.6:
            return self.pick([y for y in self.values if (y.tensor.shape, y.tensor.dtype) == (shape, dtype)])
        if self.rng.random() < 0.5:
            return self.input([n if n in (N, M) or isinstance(n, int) else 1 for n in shape], dtype)
        return self.weight([n if isinstance(n, int) and self.rng.random() < 0.7 else 1 for n in shape], dtype)

    def axis(self, x):
        require(x.tensor.ndim)
        return self.rng.randrange(x.tensor.ndim)

    def add_unary(self, x):
        choices = [(ops.negative, np.negative), (ops.abs, np.abs), (ops.relu, lambda a: np.maximum(a, 0))]
        return apply(*self.pick(choices), x, gain=1)

    def add_curve(self, x):
        require(x.tensor.dtype.is_float())
        choices = [(ops.tanh, np.tanh), (ops.sigmoid, lambda a: 1 / (1 + np.exp(-a)))]
        return apply(*self.pick(choices), x, gain=1, rounds=True)

    def add_rounding(self, x):
        require(x.tensor.dtype.is_float())
        return apply(*self.pick([(ops.floor, np.floor), (ops.round, np.round), (ops.sign, np.sign)]), x)

    def add_binary(self, x):
        name = self.pick(["add", "subtract", "multiply", "maximum", "minimum"])
        operands = self.rng.sample([x, self.partner(x)], 2)
        return apply(getattr(ops, name), getattr(np, name), *operands, gain=None if name == "multiply" else 1)

    def add_constant(self, x):
        is_float = x.tensor.dtype.is_float()
        c = self.pick([0, 1, 2, 3, *([-1, 0.5, -0.25] if is_float else [])])
        choices = [lambda a: a + c, lambda a: a - c, lambda a: c - a, lambda a: a * c]
        choices += [(lambda a: a / c) if is_float else (lambda a: a // c)] if c else []
        return apply(function := self.pick(choices), function, x, gain=4)

    def add_choice(self, x):
        test, other = self.partner(x), self.partner(x)
        require(not x.slack and not test.slack)
        return apply(
            lambda a, t, b: ops.where(a > t, a, b), lambda a, t, b: np.where(a > t, a, b), x, test, other, gain=1
        )

    def add_cast(self, x):
        dtype = data_type(self.pick(DTYPES))
        if dtype.is_float():
            return apply(lambda a: a.astype(dtype), lambda a: a, x, gain=1)
        require(all(np.isfinite(a).all() for a in x.arrays))
        return apply(lambda a: a.astype(dtype), lambda a: a.astype(np.int64), x)

    def add_transpose(self, x):
        axes = self.rng.sample(range(x.tensor.ndim), x.tensor.ndim)
        return apply(lambda a: ops.transpose(a, axes), lambda a: np.transpose(a, axes), x, gain=1)

    def add_reshape(self, x):
        axis, change = self.axis(x), self.pick(["join", "swap", "insert"])

        def reshaped(a):
            before, pair, after = a.shape[:axis], a.shape[axis : axis + 2], a.shape[axis + 2 :]
            middle = {"join": [math.prod(pair)], "swap": pair[::-1], "insert": [1, *pair]}[change]
            return a.reshape([*before, *middle, *after])

        return apply(reshaped, reshaped, x, gain=1)

    def add_slice(self, x):
        part = slice(self.pick([None, 1, -2]), self.pick([None, None, -1, 4]), self.pick([1, 1, 2, -1]))
        index = (*[slice(None)] * self.axis(x), part)
        return apply(lambda a: a[index], lambda a: a[index], x, gain=1)

    def add_concat(self, x):
        axis, other = self.axis(x), self.partner(x)
        require(other.tensor.shape == x.tensor.shape)
        return apply(lambda *a: ops.concat(a, axis), lambda *a: np.concatenate(a, axis), x, other, gain=1)

    def add_pad(self, x):
        require(x.tensor.ndim)
        pairs = [(self.pick([0, 0, 1]), self.pick([0, 0, 2])) for _ in x.tensor.shape]
        amounts = [pair[side] for side in (0, 1) for pair in pairs]
        return apply(lambda a: ops.pad(a, amounts, value=1), lambda a: np.pad(a, pairs, constant_values=1), x, gain=1)

    def add_broadcast(self, x):
        return apply(lambda a: ops.broadcast(a, [2, *a.shape]), lambda a: np.stack([a, a]), x, gain=1)

    def add_reduction(self, x):
        axis, keep, name = self.axis(x), self.pick([False, True]), self.pick(["sum", "max", "min"])
        lengths = [a.shape[axis] for a in x.arrays]
        require(name == "sum" or min(lengths))
        reference, gain = getattr(np, name), max(lengths) if name == "sum" else 1
        return apply(
            lambda a: getattr(ops, name)(a, [axis], keep), lambda a: reference(a, axis, keepdims=keep), x, gain=gain
        )

    def add_rows(self, x):
        axis = self.axis(x)
        require(x.tensor.dtype.is_float() and _largest(x.arrays) <= 16)
        choices = [(lambda a: ops.softmax(a, axis), lambda a: _softmax(a, axis)), (ops.layer_norm, _layer_norm)]
        require(all((a[np.isfinite(a)].astype(float) * 4 % 1 == 0).all() for a in x.arrays))  # no tiny variance
        return apply(*self.pick(choices), x, rounds=True)

    def add_matmul(self, x):
        require(x.tensor.ndim > 1)
        if self.rng.random() < 0.5:
            other = self.weight([x.tensor.shape[-1], self.pick([1, 3, 20])], x.tensor.dtype)
        else:
            other = apply(lambda a: a.transpose(-1, -2), lambda a: a.swapaxes(-1, -2), x)
        return apply(ops.matmul, lambda a, b: np.einsum("...ij,...jk->...ik", a, b), x, other)

    def add_conv(self, x):
        require(x.tensor.ndim == 3 and all(a.shape[1] and a.shape[2] for a in x.arrays))
        w = self.weight([self.pick([2, 8]), x.tensor.shape[1], 3], x.tensor.dtype)
        return apply(lambda a, b: ops.conv(a, b, padding=1), _conv, x, w)
