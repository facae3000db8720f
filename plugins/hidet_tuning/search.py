"""Tuning each target of a request."""

import warnings

from attrs import evolve

from hidet_core import FlowGraph, Target, TuningRequest, UnsupportedError
from hidet_core.graph.scopes import has_control
from hidet_core.plugin.option import LOCAL, get_executor, get_tuning_budget
from hidet_core.runtime import Variant
from hidet_tuning import tuner
from hidet_tuning.placement import composites_in, place
from hidet_tuning.pool import open_fleet
from hidet_tuning.samples import typical
from hidet_tuning.settings import Search
from hidet_tuning.whole import step_timer


def tune_all(request: TuningRequest) -> list[Variant]:
    backend, targets, device = request.backend, request.targets, request.graph.device
    if get_executor() == LOCAL and (foreign := [target.arch for target in targets if not backend.can_run(target)]):
        raise UnsupportedError(
            f"tuning runs the kernels, and this machine cannot run {foreign[0]}; tune on one that can, or use space 0"
        )
    budget, hints = get_tuning_budget(), request.typical_sizes
    sizes, processors = [] if hints is None else typical(request.graph.signature(), hints), {}
    for target in targets:
        is_for_this_machine = request.is_native and backend.can_run(target)
        with open_fleet(target, device, backend.processor(target) if is_for_this_machine else None) as fleet:
            processors[target] = fleet.processor
    search = Search(request.space, budget and budget / len(targets), sizes, processors)

    def build(graph: FlowGraph, target: Target, search: Search | None) -> Variant:
        built = request.build(graph, target)
        if search is None:
            return built.variant
        if has_control(graph):
            warnings.warn("the graph is not tuned: it has control flow", RuntimeWarning, stacklevel=1)
            return built.variant
        with built.context:
            return tuner.tune(built.variant, built.kernels, backend, target, device, search)

    def best(target: Target) -> Variant:
        if has_control(request.graph) or not composites_in(request.graph):
            return build(request.graph, target, search)
        half = evolve(search, budget=search.budget and search.budget / 2)  # two builds may be tuned
        with step_timer(backend, target, device, search) as timer:
            return place(request.graph, lambda graph, tuned: build(graph, target, half if tuned else None), timer)

    return list(map(best, targets))
