"""Rewrites that need no hardware: folding, common subexpressions, recognition and algebra."""

from hidet_core import GraphPass, SubgraphRewriteRule, hookimpl


@hookimpl
def register_pass() -> list[GraphPass]:
    from hidet_rewrite import constants, subexpressions  # noqa: PLC0415 - running a saved graph needs no operator

    return [
        GraphPass("fold_constants", constants.fold_constants, phase="fold"),
        GraphPass("merge_subexpressions", subexpressions.merge_subexpressions, phase="fold"),
    ]


@hookimpl
def register_rewrite_rule() -> list[SubgraphRewriteRule]:
    from hidet_rewrite import algebra, attention, coefficients, movement, recognize  # noqa: PLC0415 - as above

    return [*recognize.RULES, *attention.RULES, *algebra.RULES, *movement.RULES, *coefficients.RULES]
