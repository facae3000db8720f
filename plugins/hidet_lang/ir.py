"""What a back end needs of the kernel language: its statements, their lowering, and a printer of C to extend."""

from hidet_lang.c.scalars import INFIX, Scalars, is_half
from hidet_lang.c.scope import Names, bare, braced
from hidet_lang.c.writer import CWriter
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
    Print,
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
    "INFIX",
    "WORKER",
    "Allocate",
    "Assign",
    "Bind",
    "Block",
    "Break",
    "Buffer",
    "CWriter",
    "Declare",
    "Evaluate",
    "For",
    "Function",
    "If",
    "Invoke",
    "Names",
    "Print",
    "Scalars",
    "Statement",
    "Store",
    "VectorUnit",
    "While",
    "bare",
    "blocks",
    "braced",
    "expressions",
    "function_text",
    "has_effect",
    "is_half",
    "lower",
    "lower_body",
    "reassigned",
    "verify",
]
