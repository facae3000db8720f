"""The one engine behind rewrite and resolve rules. It guards every rewrite, so that no rule has to."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from attrs import frozen

from hidet_core.errors import PluginError
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import Operator, recording
from hidet_core.passes.context import PassContext
from hidet_core.passes.editor import GraphEditor
from hidet_core.runtime.signature import name_sources
from hidet_core.tensor.tensor import Tensor

# Sound rules rewrite each operator a few times. Far more than that means that some undo each other.
_REWRITES_PER_OPERATOR = 50
# A rewrite hands on the names of all the nodes behind it, which along a chain would take quadratic time.
_MOST_SOURCES = 256


@frozen
class Proposal:
    """An offer to replace `old`, the results of `operators`, by what `build` returns. None declines."""

    operators: Sequence[Operator]
    old: Sequence[Tensor]
    build: Callable[[], Sequence[Tensor] | Tensor | None]


Proposer: TypeAlias = Callable[[Operator, GraphEditor], Iterator[Proposal]]


@frozen
class Rule:
    """A rule as the engine sees it: it is asked about each operator of class `root`."""

    label: str
    root: type
    propose: Proposer


def _attempt(rule: Rule, proposal: Proposal, editor: GraphEditor) -> list[Tensor] | None:
    """The replacement, if the rule offers one and it is safe."""
    if editor.objection(proposal.operators, proposal.old):
        return None
    sources = tuple(dict.fromkeys(source for op in proposal.operators for source in op.sources))
    if len(sources) > _MOST_SOURCES:
        sources = sources[: _MOST_SOURCES // 2] + sources[-_MOST_SOURCES // 2 :]
    where = name_sources(sources, proposal.operators[-1].name)
    try:
        with recording(sources):
            built = proposal.build()
    except Exception as error:
        raise PluginError(f"{rule.label} failed on {where}: {type(error).__name__}: {error}") from error
    if built is None:
        return None
    new = [built] if isinstance(built, Tensor) else built
    if (
        not isinstance(new, list | tuple)
        or len(new) != len(proposal.old)
        or not all(isinstance(y, Tensor) for y in new)
    ):
        raise PluginError(f"{rule.label} must return None or {len(proposal.old)} tensors for {where}, not {built!r}")
    for a, b in zip(proposal.old, new, strict=True):
        differing = [(m, n) for m, n in zip(a.shape, b.shape, strict=False) if m != n]
        if (a.dtype, a.ndim, a.device) != (b.dtype, b.ndim, b.device) or any(
            isinstance(m, int) and isinstance(n, int) for m, n in differing
        ):
            raise PluginError(f"{rule.label} replaced {a.signature()} by {b.signature()} in {where}")
        if differing:  # perhaps the same size in another spelling, but that cannot be shown
            return None
    return None if list(new) == list(proposal.old) else list(new)


def apply_rules(graph: FlowGraph, rules: Sequence[Rule]) -> FlowGraph:
    """Rewrite until no rule applies. At each operator, the first rule that offers a replacement wins."""
    by_class: dict[type, list[Rule]] = {}

    def rules_for(op: Operator) -> list[Rule]:
        if type(op) not in by_class:
            by_class[type(op)] = [rule for rule in rules if isinstance(op, rule.root)]
        return by_class[type(op)]

    if not any(map(rules_for, graph.nodes)):
        return graph
    editor = GraphEditor(graph)
    verbose = PassContext.current().configs.get("verbose")
    fired: Counter[str] = Counter()
    budget = _REWRITES_PER_OPERATOR * (len(graph.nodes) + 20)

    def rewrite(op: Operator) -> list[Operator]:
        for rule in rules_for(op):
            for proposal in rule.propose(op, editor):
                if (new := _attempt(rule, proposal, editor)) is not None:
                    fired[rule.label] += 1
                    if verbose:
                        print(f"{rule.label} rewrote {name_sources(op.sources, repr(op))}")
                    return editor.replace(proposal.old, new)
        return []

    # Readers come later in a sweep than what they read, so one sweep does nearly everything. Another is needed
    # only where a rewrite has freed an earlier operator of its other users.
    settled = -1
    while settled != fired.total():
        settled = fired.total()
        work = editor.operators()[::-1]
        while work:
            if editor.is_alive(op := work.pop()):
                work += reversed(rewrite(op))
            if fired.total() > budget:
                busiest = ", ".join(f"{label} ({count} times)" for label, count in fired.most_common(3))
                raise PluginError(f"rewriting does not terminate; these keep firing: {busiest}")
    return editor.finish() if fired else graph
