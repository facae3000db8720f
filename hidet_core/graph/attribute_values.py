"""Operators' attributes and a graph's settings as JSON. They come back as they were, or are refused."""

import math
from typing import Any

from hidet_core.errors import HidetValueError
from hidet_core.ir.dtypes import DataType, data_type
from hidet_core.ir.expr import Call, Const, Expr, Symbol
from hidet_core.ir.guards import Guard
from hidet_core.ir.semantics import PRIMITIVES
from hidet_core.ir.traverse import walk
from hidet_core.runtime.encoding import Decoder, Encoder
from hidet_core.tensor.device import Device, as_device

_CALLS = frozenset({*PRIMITIVES, "cast", "select", "cond", "data"})


def _is_of_sizes(expr: Expr) -> bool:
    return all(isinstance(x, Const | Symbol) or (isinstance(x, Call) and x.op in _CALLS) for x in walk(expr))


def encode(value: Any, encoder: Encoder, where: str) -> Any:
    """What JSON has no form for becomes an object with one key, which names its type."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        items = [encode(item, encoder, where) for item in value]
        return items if kind is list else {"tuple": items}
    if kind is dict:
        return {"dict": [[encode(part, encoder, where) for part in pair] for pair in value.items()]}
    if kind is DataType and value.lanes == 1:
        return {"dtype": value.name}
    if kind is Device:
        return {"device": str(value)}
    if kind is Guard and _is_of_sizes(value.condition):
        return {"guard": encoder.guard(value)}
    if isinstance(value, Expr) and _is_of_sizes(value):
        return {"row": encoder.expression(value)}
    raise HidetValueError(
        f"cannot save {where}, which holds a {kind.__name__}; a saved value is made of None, booleans, numbers, "
        "strings, dtypes, devices, guards, expressions of sizes, lists, tuples and dicts"
    )


def decode(record: Any, decoder: Decoder) -> Any:
    """The inverse of `encode`."""
    match record:
        case list():
            return [decode(item, decoder) for item in record]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(decode(items, decoder))
        case {"dict": pairs}:
            return dict(decode(pairs, decoder))
        case {"dtype": name}:
            return data_type(name)
        case {"device": name}:
            return as_device(name)
        case {"guard": guard}:
            return decoder.guard(guard)
        case {"row": row}:
            return decoder.expression(row)
        case dict():
            raise ValueError(f"it has a value of the unknown type {list(record)}")
    return record


def check_expressions(expressions: list[list[Any]]) -> None:
    """These expressions will be printed as source code, so a file may put nothing in them but numbers and calls."""
    for op, first, *rest in expressions:
        if op == "symbol":
            valid = isinstance(first, str)
        elif op == "const":
            valid = data_type(first).is_float() or isinstance(rest[0], int)
        else:
            valid = op in _CALLS
        if not valid:
            raise ValueError(f"{[op, first, *rest]} is not an expression")
