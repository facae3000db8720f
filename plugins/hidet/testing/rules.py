"""Check that a rule keeps a graph's results."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from hidet.testing.building import Shapes, trace, without
from hidet.testing.results import compare, expect, magnitudes
from hidet_core import (
    FlowGraph,
    HidetTypeError,
    HidetValueError,
    Operator,
    ResolveRule,
    SubgraphRewriteRule,
    asarray,
    find_backend,
    subgraph_rewrite_pass,
)
from hidet_core.passes.context import derived_context
from hidet_core.passes.resolve import RESOLVE_RULES, resolve_pass
from hidet_core.passes.rewrite import REWRITE_RULES
from hidet_core.plugin.registry import DIRECT, Contribution


def _content(graph: FlowGraph) -> object:
    """The text alone would miss a weight that another has replaced."""
    return str(graph), {x for x in graph.usage_count if x.storage is not None}


def check_rule(
    rule: SubgraphRewriteRule | tuple[type[Operator], ResolveRule],
    fn: Callable[..., Any],
    *arrays: NDArray[Any],
    shapes: Shapes | None = None,
    fires: bool = True,
    tolerance: float | None = None,
) -> None:
    """`rule` alone must change the graph of `fn`, and keep its results on `arrays`.

    It is a record as its hook returns it: a rewrite rule, or an operator class and a resolve rule. With `fires=False`
    it must leave the graph alone, as on a near miss. `shapes` may name some of the arrays' sizes, to leave them free.
    """
    if isinstance(rule, SubgraphRewriteRule):
        apply, backend = subgraph_rewrite_pass([rule]), rule.backend
        uninstalled = without(REWRITE_RULES, lambda other: type(other) is type(rule))
    elif RESOLVE_RULES.admits(rule):
        apply, backend = resolve_pass("resolve", [Contribution(rule, DIRECT)]), rule[1].backend
        uninstalled = without(RESOLVE_RULES, lambda other: type(other[1]) is type(rule[1]))
    else:
        raise HidetTypeError(f"expected a SubgraphRewriteRule, or an (Operator class, ResolveRule) pair, not {rule!r}")
    before, names = trace(fn, shapes or [x.shape for x in arrays], [x.dtype for x in arrays])
    with derived_context({"target": find_backend(backend).target(None)} if backend else {}):
        after = apply(before)
    fired = _content(after) != _content(before)
    if not fires:
        expect(not fired, f"the rule should have left alone\n{before}\nbut made it\n{after}")
        return
    expect(fired, f"the rule did not fire on\n{before}")
    for op in before.nodes:
        if op.task is None and isinstance(rule, tuple) and isinstance(op, rule[0]):
            raise HidetValueError(f"{op.name} has no task to compare with; give check_operator a reference for it")
    inputs = [asarray(array) for array in arrays]
    with uninstalled:  # a large graph is built, which would apply a back end's rule to both sides
        expected, outputs = dict(zip(names, before.forward(inputs), strict=True)), after.forward(inputs)
    compare(f"once the rule has made\n{after}", outputs, expected, tolerance, magnitudes([expected]))
