"""Run a definition with NumPy: for small constants, small eager tensors, and as the tests' oracle.

Every index is an `arange` along an axis of its own, so one pass over an expression computes all its elements.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hidet_core.errors import HidetError, HidetIndexError, HidetValueError
from hidet_core.ir import semantics
from hidet_core.ir.compute import Computed, ScanCompute, accumulator_type, identity
from hidet_core.ir.expr import Call, Const, Dim, Expr, Failure, Load, Readable, Reduce, Symbol, Var, as_expr
from hidet_core.ir.placement import ScatterCompute, SortCompute
from hidet_core.ir.semantics import Array
from hidet_core.ir.task import Task
from hidet_core.ir.traverse import is_arithmetic

Sizes = Mapping[Symbol, int]

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.logical_and,
    "or": np.logical_or,
}
_FAILURES: dict[int, tuple[Callable[[str], HidetError], str]] = {
    Failure.INDEX_OUT_OF_RANGE: (HidetIndexError, "an index is out of range"),
    Failure.DIVISION_BY_ZERO: (HidetValueError, "an integer is divided by zero"),
    Failure.WEIGHT_OVERFLOW: (HidetValueError, "a weight is too large for float16, though not for bfloat16,"),
}


def failure_error(status: int, where: str) -> HidetError:
    """The exception for a `Failure` that happened in `where`."""
    kind, message = _FAILURES[status]
    return kind(f"{message} in {where}")


class _Scope:
    """Values at every point of a grid of `ndim` axes. `live` marks the points whose value will be used."""

    def __init__(self, known: dict[Any, Array], ndim: int, live: Array, where: str) -> None:
        self.known, self.ndim, self.live, self.where = known, ndim, live, where

    def inside(self, axes: Sequence[Var]) -> tuple["_Scope", tuple[int, ...]]:
        """The scope with `axes` added in front, so that the outer values still broadcast."""
        extents = tuple(int(self.value(axis.extent)) for axis in axes if axis.extent is not None)
        known = dict(self.known)
        for position, (axis, extent) in enumerate(zip(axes, extents, strict=True)):
            known[axis] = np.arange(extent).reshape([extent] + [1] * (len(axes) - position - 1 + self.ndim))
        live = self.live if all(extents) else np.array(False)
        return _Scope(known, self.ndim + len(axes), live, self.where), extents

    def value(self, expr: Expr) -> Array:
        if expr not in self.known:
            self.known[expr] = self._compute(expr)
        return self.known[expr]

    def _branch(self, expr: Expr, taken: Array) -> Array:
        if is_arithmetic(expr):
            return self.value(expr)
        return _Scope(dict(self.known), self.ndim, self.live & taken, self.where).value(expr)

    def _compute(self, expr: Expr) -> Array:
        dtype = expr.dtype.numpy
        match expr:
            case Const(value):
                return np.array(value, dtype)
            case Load(tensor, indices):
                return self._load(tensor, [self.value(index) for index in indices])
            case Reduce():
                return self._reduce(expr)
            case Call("cast" | "data", (operand,)):
                return semantics.convert(self.value(operand), dtype)
            case Call("bitcast", (operand,)):
                return np.asarray(self.value(operand)).view(dtype)
            case Call("select", args):
                return np.where(*map(self.value, args))
            case Call("cond", (condition, a, b)):
                test = self.value(condition)
                return np.where(test, self._branch(a, test), self._branch(b, ~test))
            case Call("fail", (Const(status),)):
                if self.live.any():
                    raise failure_error(int(status), self.where)
                return np.zeros((), dtype)
            case Call(op, args):
                return semantics.apply(op, [self.value(arg) for arg in args], dtype)
        raise HidetValueError(f"{expr} has no value in {self.where}")

    def _load(self, tensor: Readable, indices: list[Array]) -> Array:
        data = self.known[tensor]
        for index, size in zip(indices, data.shape, strict=True):
            if (self.live & ((index < 0) | (index >= size))).any():
                raise HidetIndexError(f"the definition of {self.where} reads outside {tensor.name}{list(data.shape)}")
        if data.size == 0:
            return np.zeros((), data.dtype)
        return np.asarray(data[tuple(np.clip(i, 0, size - 1) for i, size in zip(indices, data.shape, strict=True))])

    def _reduce(self, expr: Reduce) -> Array:
        scope, extents = self.inside(expr.axes)
        body = scope.value(expr.body)
        outer = ((1,) * scope.ndim + body.shape)[len(body.shape) + len(extents) :]
        body = np.broadcast_to(body, extents + outer)
        if expr.kind in ("argmax", "argmin"):
            wide = body.astype(accumulator_type(expr.body.dtype).numpy)
            return np.asarray(getattr(wide, expr.kind)(axis=0)) if extents[0] else np.zeros(outer, np.int64)
        # As an oracle, it should carry less rounding error than the kernels that it judges.
        dtype = np.dtype(np.float64) if expr.dtype.is_float() else body.dtype
        with np.errstate(all="ignore"):
            total = _UFUNCS[expr.kind].reduce(
                body, axis=tuple(range(len(extents))), dtype=dtype, initial=identity(expr.kind, expr.dtype)
            )
        return semantics.convert(np.asarray(total), body.dtype)

    def _scatter(self, node: ScatterCompute) -> Array:
        scope, extents = self.inside(node.points)
        chosen = np.broadcast_to(scope.value(node.where), extents)
        *target, updates = (
            np.broadcast_to(scope._branch(part, chosen), extents)[chosen] for part in (*node.target, node.update)
        )
        result = np.array(self.known[node.base], order="C")
        offsets = np.zeros(len(updates), np.int64)
        for index, size in zip(target, result.shape, strict=True):
            if ((index < 0) | (index >= size)).any():
                raise failure_error(Failure.INDEX_OUT_OF_RANGE, self.where)
            offsets = offsets * size + index
        if node.kind == "replace":
            places, last = np.unique(offsets[::-1], return_index=True)
            result.reshape(-1)[places] = updates[::-1][last]
        else:
            with np.errstate(all="ignore"):
                _UFUNCS[node.kind].at(result.reshape(-1), offsets, updates)
        return result

    def _sort(self, node: SortCompute) -> Array:
        scope, extents = self.inside(node.points)
        keys = np.broadcast_to(scope.value(node.value), extents).astype(accumulator_type(node.value.dtype).numpy)
        ranks = np.unique(keys, return_inverse=True)[1].reshape(extents)  # unlike the keys, these can be negated
        columns = np.moveaxis(-ranks if node.descending else ranks, -1, 0)[::-1]
        order = np.lexsort([np.zeros(extents[:-1], np.int8), *columns], axis=node.axis).astype(np.int64)
        count = int(self.value(as_expr(node.shape[node.axis])))
        return np.ascontiguousarray(order[(slice(None),) * node.axis + (slice(count),)])

    def stage(self, node: Computed) -> Array:
        if isinstance(node, ScatterCompute):
            return self._scatter(node)
        if isinstance(node, SortCompute):
            return self._sort(node)
        scope, extents = self.inside(node.axes)
        values = np.broadcast_to(scope.value(node.value), extents)
        return np.array(_scan(node, values) if isinstance(node, ScanCompute) else values, order="C")


def _scan(node: ScanCompute, values: Array) -> Array:
    rows = np.moveaxis(values, node.axis, 0)[:: -1 if node.reverse else 1].astype(accumulator_type(node.dtype).numpy)
    start = np.full((1, *rows.shape[1:]), identity(node.kind, node.dtype), rows.dtype)
    with np.errstate(all="ignore"):
        totals = _UFUNCS[node.kind].accumulate(np.concatenate([start, rows]), axis=0, dtype=rows.dtype)
    totals = totals[:-1] if node.exclusive else totals[1:]
    return semantics.convert(np.moveaxis(totals[:: -1 if node.reverse else 1], 0, node.axis), values.dtype)


def _outermost(sizes: Sizes, where: str) -> _Scope:
    return _Scope({symbol: np.array(size, np.int64) for symbol, size in sizes.items()}, 0, np.array(True), where)


def evaluate_task(task: Task, inputs: Sequence[Array], sizes: Sizes | None = None) -> list[Array]:
    """The task's outputs. A definition that reads out of bounds raises."""
    scope = _outermost(sizes or {}, task.name)
    scope.known.update(zip(task.inputs, inputs, strict=True))
    for node, definition in task.stages.items():
        scope.known[node] = scope.stage(definition)
    return [scope.known[output] for output in task.outputs]


def array_evaluator(known: dict[Expr, Array]) -> Callable[[Expr], Array]:
    """A function that evaluates arithmetic elementwise on the arrays that `known` has for its variables.

    It remembers its results in `known`, to which the caller may go on adding variables.
    """
    return _Scope(known, 0, np.array(True), "an expression").value


def size_evaluator(sizes: Sizes) -> Callable[[Dim], int]:
    """A function that gives the value of any size or condition over these symbols."""
    known: dict[Expr, int] = {symbol: size for symbol, size in sizes.items()}  # noqa: C416 - widens the key type

    def value(size: Dim) -> int:
        if isinstance(size, int):
            return size
        if size not in known:
            known[size] = compute(size)
        return known[size]

    def compute(size: Expr) -> int:
        # Sizes are evaluated for each new input shape, so the common arithmetic bypasses NumPy and cannot wrap.
        match size:
            case Const(number):
                return int(number)
            case Call(op, (a, b)) if op in _EXACT and a.dtype.is_integer():
                return _EXACT[op](value(a), value(b))
        return int(_outermost(sizes, "a size").value(size))

    return value


_EXACT: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "eq": int.__eq__,
    "le": int.__le__,
    "lt": int.__lt__,
}
