"""The kernel language, on which schedules and back ends build. docs/kernels.md is its guide.

A schedule needs these exports, and the modules `types`, `mapping`, `layout` and `cuda`. A back end also needs `ir`.
"""

from hidet_core.ir import cast
from hidet_lang.declarations import as_tensor_pointer, attrs, register_tensor, shared_tensor, workspace
from hidet_lang.intrinsics import dot_bytes, dot_pairs, fma, lane, larger, prefetch, shuffle, vload, vstore
from hidet_lang.loops import grid
from hidet_lang.module import IRModule, script_module
from hidet_lang.printing import printf
from hidet_lang.tensors import tensor
from hidet_lang.translate import Script, inline, script

__all__ = [
    "IRModule",
    "Script",
    "as_tensor_pointer",
    "attrs",
    "cast",
    "dot_bytes",
    "dot_pairs",
    "fma",
    "grid",
    "inline",
    "lane",
    "larger",
    "prefetch",
    "printf",
    "register_tensor",
    "script",
    "script_module",
    "shared_tensor",
    "shuffle",
    "tensor",
    "vload",
    "vstore",
    "workspace",
]
