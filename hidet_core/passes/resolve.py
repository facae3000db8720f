"""Rules that replace one operator by others."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from hidet_core.errors import HidetTypeError, UnsupportedError
from hidet_core.graph.operator import Operator
from hidet_core.passes.context import PassContext
from hidet_core.passes.editor import GraphEditor
from hidet_core.passes.engine import Proposal, Rule, apply_rules
from hidet_core.passes.graph_pass import PHASES_EXPECTED, GraphPass, has_phase
from hidet_core.plugin.registry import Contribution, Hook, registry
from hidet_core.tensor.tensor import Tensor


class ResolveRule:
    """Replaces an operator of the class for which it is registered. What it returns is resolved in turn."""

    phase = "resolve"
    backend: str | None = None
    priority = 0

    def resolve(self, op: Any) -> list[Tensor] | None:
        """One tensor for each of `op`'s outputs, or None to pass it to the next rule."""
        raise UnsupportedError(f"{type(self).__name__} does not define resolve")

    def get_config(self, name: str, default: Any = None) -> Any:
        """A setting of the current `PassContext`."""
        return PassContext.current().configs.get(name, default)


Entry: TypeAlias = tuple[type[Operator], ResolveRule]


def _is_entry(record: object) -> bool:
    match record:
        case (type() as op_class, ResolveRule() as rule):
            return issubclass(op_class, Operator) and has_phase(rule)
    return False


RESOLVE_RULES: Hook[Entry] = Hook(
    "register_resolve_rule",
    f"(Operator subclass, ResolveRule instance {PHASES_EXPECTED}) pairs",
    _is_entry,
    lambda entry: entry[1].priority,
)

R = TypeVar("R", bound=ResolveRule | type[ResolveRule])


def register_resolve_rule(op_cls: type[Operator]) -> Callable[[R], R]:
    """Decorate a `ResolveRule` class to have it asked about `op_cls`, before the rules registered earlier."""

    def register(rule: R) -> R:
        entry: Any = op_cls, rule() if isinstance(rule, type) else rule
        if not _is_entry(entry):
            raise HidetTypeError(f"register_resolve_rule takes {RESOLVE_RULES.expected}, not {(op_cls, rule)!r}")
        registry().add(RESOLVE_RULES, entry)
        return rule

    return register


def resolve_pass(
    name: str, entries: Sequence[Contribution[Entry]], only: Callable[[Operator], bool] = lambda op: True
) -> GraphPass:
    def for_engine(found: Contribution[Entry]) -> Rule:
        op_class, rule = found.record

        def propose(op: Operator, editor: GraphEditor) -> Iterator[Proposal]:
            if only(op):
                yield Proposal([op], op.outputs, partial(rule.resolve, op))

        return Rule(f"the resolve rule {type(rule).__name__!r} of {found.plugin}", op_class, propose)

    return GraphPass(name, lambda graph, context: apply_rules(graph, [for_engine(found) for found in entries]))
