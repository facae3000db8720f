"""Patterns of operators, and the rules that replace them."""

from hidet_core import MatchDict, OperatorPattern, SubgraphRewriteRule, TensorPattern, op_pattern
from hidet_core.passes.rewrite import register_rewrite_rule

__all__ = [
    "MatchDict",
    "OperatorPattern",
    "SubgraphRewriteRule",
    "TensorPattern",
    "op_pattern",
    "register_rewrite_rule",
]
