"""Sequences and optionals. They exist only while importing: a sequence is a list, and an empty optional is None."""

import hidet_ops as ops
from hidet_core import HidetIndexError, HidetTypeError, HidetValueError, Tensor, UnsupportedError
from hidet_core.ir import Dim
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.graph import Value
from hidet_onnx.limits import check_limit
from hidet_onnx.node import OnnxNode
from hidet_ops.axes import axis_of

MAX_LENGTH = 4096


def _sequence(node: OnnxNode) -> list[Tensor]:
    if not isinstance(value := node.value(0), list):
        raise HidetTypeError(f"input 0 must be a sequence, not {'an empty optional' if value is None else 'a tensor'}")
    return value


def _position(node: OnnxNode, operand: int, length: int, last: int) -> int:
    """An input that counts from either end, and may be as large as `last`, which is also its default."""
    position: int = node.number(operand) if node.has(operand) else last
    if not -length <= position <= last:
        raise HidetIndexError(f"the position {position} lies outside a sequence of length {length}")
    return position + length if position < 0 else position


def _empty(node: OnnxNode) -> list[Value]:
    node.ignore("dtype")
    return [[]]


def _at(node: OnnxNode) -> Tensor:
    items = _sequence(node)
    if not node.is_fixed(1) and len({x.shape for x in items}) == 1:
        return ops.take(ops.concat([x.unsqueeze(0) for x in items], 0), node.input(1).reshape([]))
    return items[_position(node, 1, len(items), len(items) - 1)]


def _insert(node: OnnxNode) -> list[Value]:
    items = _sequence(node)
    position = _position(node, 2, len(items), len(items))
    return [[*items[:position], node.input(1), *items[position:]]]


def _erase(node: OnnxNode) -> list[Value]:
    items = _sequence(node)
    position = _position(node, 1, len(items), len(items) - 1)
    return [items[:position] + items[position + 1 :]]


def _split(node: OnnxNode) -> list[Value]:
    x, keep = node.input(0), node.attribute("keepdims") or node.has(1)
    axis = axis_of(node.attribute("axis"), x.ndim)
    if node.has(1) and node.input(1).ndim:
        return [ops.split(x, node.sizes(1), axis)]
    size, each = x.shape[axis], node.number(1) if node.has(1) else 1
    if not isinstance(size, int):
        raise UnsupportedError(
            f"a sequence's length must be fixed while compiling, but it follows {size}; pin that with `shapes`"
        )
    if each <= 0:
        raise HidetValueError(f"the size of the parts must be positive, not {each}")
    check_limit(-(-size // each), MAX_LENGTH, "the length of the sequence")
    sections: list[Dim] = [min(each, size - start) for start in range(0, size, each)]
    return [[part if keep else part.squeeze(axis) for part in ops.split(x, sections, axis)]]


def _concat(node: OnnxNode) -> Tensor:
    items, axis, new = _sequence(node), node.attribute("axis"), node.attribute("new_axis")
    return ops.concat([x.unsqueeze(axis) if new else x for x in items], axis)


def _optional(node: OnnxNode) -> list[Value]:
    node.ignore("type")
    return [node.value(0) if node.has(0) else None]


def _has_element(node: OnnxNode) -> Tensor:
    return ops.full([], node.has(0) and node.value(0) is not None, "bool", node.device)


def _element(node: OnnxNode) -> list[Value]:
    if node.value(0) is None:
        raise HidetValueError("the optional is empty")
    return [node.value(0)]


CONVERTERS = [
    OnnxConverter("ConcatFromSequence", _concat, since=11),
    OnnxConverter("Optional", _optional, since=15),
    OnnxConverter("OptionalGetElement", _element, since=15),
    OnnxConverter("OptionalHasElement", _has_element, since=15),
    OnnxConverter("SequenceAt", _at, since=11),
    OnnxConverter("SequenceConstruct", lambda node: [node.inputs()], since=11),
    OnnxConverter("SequenceEmpty", _empty, since=11),
    OnnxConverter("SequenceErase", _erase, since=11),
    OnnxConverter("SequenceInsert", _insert, since=11),
    OnnxConverter("SequenceLength", lambda node: ops.full([], len(_sequence(node)), "int64", node.device), since=11),
    OnnxConverter("SplitToSequence", _split, since=11),
]
