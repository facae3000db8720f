"""Check that a rule keeps a graph's results."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from hidet.testing.building import Shapes, trace
from hidet.testing.results import compare, expect
from hidet_core import HidetTypeError, Operator, ResolveRule, SubgraphRewriteRule, asarray, subgraph_rewrite_pass
from hidet_core.build.backend import find_backend
from hidet_core.passes.context import derived_context
from hidet_core.passes.resolve import RESOLVE_RULES, resolve_pass
from hidet_core.plugin.registry import DIRECT, Contribution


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
    elif RESOLVE_RULES.admits(rule):
        apply, backend = resolve_pass("resolve", [Contribution(rule, DIRECT)]), rule[1].backend
    else:
        raise HidetTypeError(f"expected a SubgraphRewriteRule, or an (Operator class, ResolveRule) pair, not {rule!r}")
    before, names = trace(fn, shapes or [x.shape for x in arrays], [x.dtype for x in arrays])
    with derived_context({"target": find_backend(backend).target(None)} if backend else {}):
        after = apply(before)
    if not fires:
        expect(str(after) == str(before), f"the rule should have left alone\n{before}\nbut made it\n{after}")
        return
    expect(str(after) != str(before), f"the rule did not fire on\n{before}")
    inputs = [asarray(array) for array in arrays]
    expected = dict(zip(names, before.forward(inputs), strict=True))
    compare(f"once the rule has made\n{after}", after.forward(inputs), expected, tolerance)
