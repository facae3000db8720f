"""What a back end needs of the kernel language: its statements, and the lowering that it prints the result of."""

from hidet_lang.intrinsics import ACROSS, has_effect
from hidet_lang.lowering import VectorUnit, lower, lower_body
from hidet_lang.lowering.workspace import WORKER
from hidet_lang.printer import function_text
from hidet_lang.statements import (
    Allocate,
    Assign,
    Bind,
    Block,
    Break,
    Buffer,
    Declare,
    Evaluate,
    For,
    Function,
    If,
    Invoke,
    Statement,
    Store,
    While,
    blocks,
    expressions,
    reassigned,
)
from hidet_lang.verifier import verify

__all__ = [
    "ACROSS",
    "WORKER",
    "Allocate",
    "Assign",
    "Bind",
    "Block",
    "Break",
    "Buffer",
    "Declare",
    "Evaluate",
    "For",
    "Function",
    "If",
    "Invoke",
    "Statement",
    "Store",
    "VectorUnit",
    "While",
    "blocks",
    "expressions",
    "function_text",
    "has_effect",
    "lower",
    "lower_body",
    "reassigned",
    "verify",
]
