"""The `register_tuner` hook: how a plugin takes over a build whose search space is not 0."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from attrs import frozen

from hidet_core.build.backend import Backend, KernelCode
from hidet_core.errors import HidetValueError
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.ir.fusion import Fusion
from hidet_core.ir.target import Target
from hidet_core.passes.context import PassContext
from hidet_core.plugin.registry import Hook
from hidet_core.runtime.variant import Variant

TypicalSizes: TypeAlias = Mapping[str, int] | Sequence[Mapping[str, int]]


@frozen
class DefaultBuild:
    """A graph built with the default schedules.

    `kernels[step.kernel]` is what a step of the variant computes, and its code. Schedules run inside `context`.
    """

    variant: Variant
    kernels: Sequence[tuple[Fusion, KernelCode]]
    context: PassContext


@frozen(kw_only=True)
class TuningRequest:
    """A graph to tune. `build(graph, target)` builds it, or any graph with the same inputs and outputs, untuned.

    `space` and `typical_sizes` are as the user gave them. `is_native` says that the user named no architecture.
    """

    graph: FlowGraph
    backend: Backend
    targets: Sequence[Target]
    is_native: bool
    space: int
    typical_sizes: TypicalSizes | None
    build: Callable[[FlowGraph, Target], DefaultBuild]


@frozen
class Tuner:
    """`tune(request)` returns a `Variant` for each of the request's targets. The tuner of highest priority is used."""

    name: str
    tune: Callable[[TuningRequest], Sequence[Variant]]
    priority: int = 0


TUNERS = Hook.of("register_tuner", Tuner)


def find_tuner(graph: FlowGraph, space: int, typical_sizes: TypicalSizes | None) -> Tuner | None:
    """None for search space 0, where settings that only a tuner could honour are errors."""
    if space != 0:
        return TUNERS.find(f"has a tuner, which search space {space} needs").record
    remedy = "and the search space is 0; pass space=1 or 2, or call hidet.option.search_space"
    if (PassContext.current().configs | graph.configs).get("parallel_k") == "search":
        raise HidetValueError(f"set_parallel_k(search=True) needs the tuner, {remedy}")
    if typical_sizes is not None:
        raise HidetValueError(f"typical_sizes are for the tuner, {remedy}")
    return None
