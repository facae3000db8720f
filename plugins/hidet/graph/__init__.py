"""Tensors, operators and graphs, and their optimisation."""

from typing import TYPE_CHECKING

from hidet import nn
from hidet._creation import *
from hidet._names import lazy_names
from hidet.graph import ops, transforms
from hidet_core import FlowGraph, GraphPassInstrument, Operator, PassContext, Tensor, optimize, trace_from
from hidet_offload import partition

if TYPE_CHECKING:
    from hidet.graph import frontend, quant
else:
    __getattr__, __dir__ = lazy_names(__name__, {"frontend": "hidet.graph.frontend", "quant": "hidet.graph.quant"})

__all__ = [
    "FlowGraph",
    "GraphPassInstrument",
    "Operator",
    "PassContext",
    "Tensor",
    "asarray",
    "empty",
    "empty_like",
    "from_dlpack",
    "from_numpy",
    "from_torch",
    "frontend",
    "full",
    "full_like",
    "nn",
    "ones",
    "ones_like",
    "ops",
    "optimize",
    "partition",
    "quant",
    "randn",
    "randn_like",
    "symbol",
    "symbol_like",
    "trace_from",
    "transforms",
    "zeros",
    "zeros_like",
]
