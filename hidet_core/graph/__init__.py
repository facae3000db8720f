"""Operators, graphs and modules.

The exports are the control operators and what it takes to trace them, as `hidet_ops` does for `cond` and `loop`.
"""

from hidet_core.graph.control import BindOp, DrawOp, HostCallOp, IfOp, LoopOp, declared
from hidet_core.graph.operator import ControlOp, current_recording
from hidet_core.graph.order import defining_outputs, running_order
from hidet_core.graph.parameters import has_values
from hidet_core.graph.sizes import new_size
from hidet_core.runtime.host import find_host_function

__all__ = [
    "BindOp",
    "ControlOp",
    "DrawOp",
    "HostCallOp",
    "IfOp",
    "LoopOp",
    "current_recording",
    "declared",
    "defining_outputs",
    "find_host_function",
    "has_values",
    "new_size",
    "running_order",
]
