"""On a CPU, 16 bits are a way to store weights. The arithmetic is float32, so rounding activations would only cost."""

from hidet_core import FlowGraph, GraphPass, PassContext, Tensor, recording
from hidet_core.ir import float32
from hidet_ops.quant import PrecisionCastOp


def _keep_activations_wide(graph: FlowGraph, context: PassContext) -> FlowGraph:
    if not any(isinstance(op, PrecisionCastOp) for op in graph.nodes):
        return graph
    new: dict[Tensor, Tensor] = {}
    for op in graph.nodes:
        inputs = [new.get(x, x) for x in op.inputs]
        with recording(op.sources):
            if isinstance(op, PrecisionCastOp):
                new[op.outputs[0]] = inputs[0].astype(float32)
            elif any(x.dtype is not old.dtype for x, old in zip(inputs, op.inputs, strict=True)):
                new.update(zip(op.outputs, type(op)(*inputs, **op.attrs).outputs, strict=True))  # type: ignore[arg-type]
            elif not new.keys().isdisjoint(op.inputs):
                op.retrace(new)
    return graph.with_outputs([new.get(y, y) for y in graph.outputs])


WIDE_ACTIVATIONS = GraphPass("wide_activations", _keep_activations_wide, phase="algorithm", backend="cpu", priority=1)
