"""On a CPU, 16 bits are a way to store weights. The arithmetic is float32, so rounding activations would only cost."""

from hidet_core import FlowGraph, GraphPass, Operator, PassContext, Tensor
from hidet_core.ir import float32
from hidet_ops.quant import PrecisionCastOp


def _widened(op: Operator, inputs: list[Tensor]) -> list[Tensor] | None:
    if isinstance(op, PrecisionCastOp):
        return [inputs[0].astype(float32)]
    changed = any(x.dtype is not old.dtype for x, old in zip(inputs, op.inputs, strict=True))
    return type(op)(*inputs, **op.attrs).outputs if changed else None  # type: ignore[arg-type]


def _keep_activations_wide(graph: FlowGraph, context: PassContext) -> FlowGraph:
    return graph.transform(_widened)


WIDE_ACTIVATIONS = GraphPass("wide_activations", _keep_activations_wide, phase="algorithm", backend="cpu", priority=1)
