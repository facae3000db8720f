"""Rules that change a graph. The `register_` functions feed the same registry as the hooks of that name."""

from hidet.graph.transforms import graph_patterns
from hidet_core import (
    GraphPass,
    GraphPassInstrument,
    MatchDict,
    OperatorPattern,
    PassContext,
    ResolveRule,
    SubgraphRewriteRule,
    TensorPattern,
    op_pattern,
)
from hidet_core.passes.resolve import register_resolve_rule
from hidet_core.passes.rewrite import (
    clear_registered_rewrite_rules,
    register_rewrite_rule,
    registered_rewrite_rules,
    subgraph_rewrite_pass,
)

__all__ = [
    "GraphPass",
    "GraphPassInstrument",
    "MatchDict",
    "OperatorPattern",
    "PassContext",
    "ResolveRule",
    "SubgraphRewriteRule",
    "TensorPattern",
    "clear_registered_rewrite_rules",
    "graph_patterns",
    "op_pattern",
    "register_resolve_rule",
    "register_rewrite_rule",
    "registered_rewrite_rules",
    "subgraph_rewrite_pass",
]
