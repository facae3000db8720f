"""The kernel language, on which schedules and back ends build. docs/kernels.md is its guide.

A schedule needs these exports, `hidet_lang.types` and `hidet_lang.mapping`. A back end also needs `hidet_lang.ir`.
"""

from hidet_core.ir import cast
from hidet_lang.declarations import as_tensor_pointer, attrs, register_tensor, workspace
from hidet_lang.intrinsics import dot_bytes, fma, lane, larger, prefetch, shuffle, vload, vstore
from hidet_lang.loops import grid
from hidet_lang.translate import Script, inline, script

__all__ = [
    "Script",
    "as_tensor_pointer",
    "attrs",
    "cast",
    "dot_bytes",
    "fma",
    "grid",
    "inline",
    "lane",
    "larger",
    "prefetch",
    "register_tensor",
    "script",
    "shuffle",
    "vload",
    "vstore",
    "workspace",
]
