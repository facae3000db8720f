"""What operators and graphs ask of the compiler when they are called, and not traced; see `graph/compiler.py`."""

from cachetools import LRUCache

from hidet_core.build.pipeline import build as build
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import Operator
from hidet_core.ir.fusion import structure
from hidet_core.passes.context import PassContext
from hidet_core.plugin.locks import fork_safe_lock
from hidet_core.plugin.option import get_num_threads
from hidet_core.runtime.compiled_graph import CompiledGraph
from hidet_core.tensor.tensor import Tensor

_built: LRUCache[object, CompiledGraph] = LRUCache(256)
_lock = fork_safe_lock()


def execute(op: Operator) -> list[Tensor]:
    """Run one operator on its concrete inputs, as a graph of its own."""
    definition = op.task and structure([op.task.inputs, op.task.outputs])
    types = tuple((x.shape, x.dtype) for x in op.inputs)
    key = type(op), type(op.task), repr(op.attrs), types, definition, op.device, get_num_threads()
    with _lock:
        compiled = _built.get(key)
    if compiled is None:
        symbols = [Tensor(x.shape, x.dtype, x.device) for x in op.inputs]
        with PassContext():
            compiled = build(FlowGraph(op.with_inputs(symbols).outputs, symbols))
        if not compiled.weights:  # with no inputs, the result itself would be kept as a weight
            with _lock:
                _built[key] = compiled
    return compiled.run_async(op.inputs)
