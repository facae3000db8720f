"""Rules that replace a pattern of operators."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from hidet_core.errors import HidetTypeError, PluginError, UnsupportedError
from hidet_core.graph.operator import Operator
from hidet_core.passes.editor import GraphEditor
from hidet_core.passes.engine import Proposal, Rule, apply_rules
from hidet_core.passes.graph_pass import PHASES_EXPECTED, GraphPass, has_phase
from hidet_core.passes.pattern import MatchDict, Matcher, TensorPattern
from hidet_core.plugin.registry import DIRECT, Contribution, Hook, registry
from hidet_core.tensor.tensor import Tensor


class SubgraphRewriteRule:
    """Replaces the tensors that match `source()` by those that `target()` builds.

    The engine passes over a match whose inner values are needed elsewhere, and checks shapes and dtypes.
    """

    phase = "simplify"
    backend: str | None = None
    priority = 0
    name = ""

    def __init__(self, name: str = "") -> None:
        self.name = name or type(self).__name__

    def source(self) -> list[TensorPattern]:
        """The outputs of the pattern. There may be several, if they are connected."""
        raise UnsupportedError(f"{type(self).__name__} does not define source")

    def target(self, matched: MatchDict) -> list[Tensor] | None:
        """One tensor for each output of the source, or None to leave this match alone."""
        raise UnsupportedError(f"{type(self).__name__} does not define target")


REWRITE_RULES: Hook[SubgraphRewriteRule] = Hook(
    "register_rewrite_rule",
    f"SubgraphRewriteRule instances {PHASES_EXPECTED}",
    lambda record: isinstance(record, SubgraphRewriteRule) and has_phase(record),
)

R = TypeVar("R", bound=SubgraphRewriteRule | type[SubgraphRewriteRule])


def _instance(rule: object) -> SubgraphRewriteRule:
    instance = rule() if isinstance(rule, type) and issubclass(rule, SubgraphRewriteRule) else rule
    if not isinstance(instance, SubgraphRewriteRule) or not has_phase(instance):
        raise HidetTypeError(f"expected a SubgraphRewriteRule {PHASES_EXPECTED}, not {rule!r}")
    return instance


def register_rewrite_rule(rule: R) -> R:
    """Add a rule, ahead of all others in its phase. Give an instance, or use this to decorate a class."""
    registry().add(REWRITE_RULES, _instance(rule))
    return rule


def registered_rewrite_rules() -> list[SubgraphRewriteRule]:
    """All rules, in the order in which they are tried."""
    return REWRITE_RULES.records()


def clear_registered_rewrite_rules() -> None:
    """Remove every rule, those of plugins included."""
    registry().clear(REWRITE_RULES)


def _for_engine(found: Contribution[SubgraphRewriteRule]) -> Rule:
    rule = found.record
    label = f"the rewrite rule {rule.name or type(rule).__name__!r} of {found.plugin}"
    try:
        matcher = Matcher(rule.source())
    except Exception as error:
        raise PluginError(f"{label} has no valid source: {type(error).__name__}: {error}") from error

    def propose(op: Operator, editor: GraphEditor) -> Iterator[Proposal]:
        for matched in matcher.matches(op, editor):
            operators = matcher.operators(matched)
            if not any(inner.effectful for inner in operators):
                yield Proposal(operators, [matched[y] for y in matcher.outputs], partial(rule.target, matched))

    return Rule(label, matcher.root.op_cls, propose)


def rewrite_pass(name: str, rules: Sequence[Contribution[SubgraphRewriteRule]]) -> GraphPass:
    return GraphPass(name, lambda graph, context: apply_rules(graph, [_for_engine(found) for found in rules]))


def subgraph_rewrite_pass(rewrite_rules: Sequence[SubgraphRewriteRule] | None = None) -> GraphPass:
    """A pass to call on a graph. It applies `rewrite_rules`, or else the registered rules that name no back end."""
    if rewrite_rules is None:
        rules = [found for found in REWRITE_RULES.contributions() if found.record.backend is None]
    else:
        listed = rewrite_rules if isinstance(rewrite_rules, Iterable) else [rewrite_rules]
        rules = [Contribution(_instance(rule), DIRECT) for rule in listed]
    return rewrite_pass("subgraph_rewrite", rules)
