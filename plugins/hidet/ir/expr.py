"""Scalar expressions."""

from hidet_core.ir import Expr, cast, if_then_else, logical_and, logical_not, logical_or

__all__ = ["Expr", "cast", "if_then_else", "logical_and", "logical_not", "logical_or"]
