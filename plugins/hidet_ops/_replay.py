"""Trace a control operator again, on other inputs and sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

from hidet_core import Tensor, recording
from hidet_core.graph import BindOp, ControlOp, DrawOp, HostCallOp, IfOp, current_recording, declared
from hidet_core.ir import Dim, Symbol, boolean
from hidet_ops.control_flow import cond, loop
from hidet_ops.run_values import host_call, random_stream, sizes_from


def replay(
    op: ControlOp, inputs: Sequence[Tensor], attrs: Mapping[str, Any], values: dict[Symbol, Dim]
) -> list[Tensor]:
    """`op` traced anew, with `values` in `attrs` already. They gain an entry for each symbol that it binds."""
    outer = current_recording()
    with recording(outer.sources if outer and outer.sources else op.sources) as scope:
        outputs = _replay(op, inputs, attrs, values)
    if outer is not None:
        outer.operators += scope.operators
    for each in scope.operators:
        if isinstance(each, ControlOp):
            declared(each)
    return outputs


def _replay(
    op: ControlOp, inputs: Sequence[Tensor], attrs: Mapping[str, Any], values: dict[Symbol, Dim]
) -> list[Tensor]:
    match op:
        case BindOp():
            values.update(zip(op.defines, sizes_from(inputs[0]), strict=True))
            return []
        case DrawOp():
            like = Tensor((), op.outputs[0].dtype, op.outputs[0].device)
            values[op.defines[0]] = random_stream(like, attrs["repeatable"])
            return []
        case HostCallOp():
            return host_call(attrs["function"], inputs, attrs["types"], **attrs["attributes"])
        case IfOp():
            then, otherwise = (
                lambda name=name: attrs[name].traced(inputs, dict(values)) for name in ("then", "otherwise")
            )
            outputs = cond(attrs["condition"], then, otherwise)
        case _:
            body, carried = attrs["body"], attrs["carried"]

            def step(index: Dim, *state: Tensor) -> list[Tensor]:
                inner = values | {op.attrs["index"]: index} | _sizes_of(op, body.inputs[:carried], state)
                results: list[Tensor] = body.traced([*state, *inputs[carried:]], inner)
                return [results[-1].astype(boolean), *results[:-1]] if attrs["stops"] else results

            outputs = loop(step, inputs[:carried], attrs["count"], True if attrs["stops"] else None)
    values.update(_sizes_of(op, op.outputs, outputs))
    return outputs


def _sizes_of(op: ControlOp, old: Sequence[Tensor], new: Sequence[Tensor]) -> dict[Symbol, Dim]:
    own = set(op.defines)
    pairs = [pair for a, b in zip(old, new, strict=True) for pair in zip(a.shape, b.shape, strict=True)]
    return {symbol: size for symbol, size in pairs if isinstance(symbol, Symbol) and symbol in own}
