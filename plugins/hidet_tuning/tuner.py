"""Tuning a graph, from top to bottom."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from attrs import evolve

from hidet_core import FlowGraph, TuningRequest, blame, progress
from hidet_core.runtime import Variant
from hidet_tuning.candidates import list_configs
from hidet_tuning.executors import EXECUTORS
from hidet_tuning.graph_search import GraphSearch
from hidet_tuning.kernel_search import KernelSearch
from hidet_tuning.options import BUDGET, EXECUTOR, SCHEDULER
from hidet_tuning.placement import composites_in, place, time_steps
from hidet_tuning.samples import find_samples, typical
from hidet_tuning.session import Session
from hidet_tuning.trial import Sizes

# What space 1 may spend on a kernel in stage 1. A batch or a hang may overrun it.
_SECONDS_A_KERNEL = 35.0
# Stage 2's share of the budget, and the most that it spends on timing at one sample.
_GRAPH_SHARE, _SECONDS_A_SAMPLE = 0.2, 15.0


def tune(request: TuningRequest) -> list[Variant]:
    backend, device = request.backend, request.graph.device
    hints = [] if request.typical_sizes is None else typical(request.graph.signature(), request.typical_sizes)
    executor, budget = EXECUTORS.find("has the executor", EXECUTOR.get()).record, BUDGET.get() or math.inf
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="hidet-trials-", ignore_cleanup_errors=True))
        sessions = []
        for target in request.targets:  # connect for all of them before any time is spent
            processor = backend.processor(target) if request.is_native and backend.can_run(target) else None
            with blame(f"the executor {executor.name!r}"):
                pool = stack.enter_context(executor.connect(SCHEDULER.get(), target, device, processor))
            sessions.append(Session(backend, target, device, pool, Path(folder), budget / len(request.targets)))
        tune_one = _tune_with_libraries if composites_in(request.graph) else _tune_kernels
        return [tune_one(request, request.graph, session, hints) for session in sessions]


def _tune_with_libraries(request: TuningRequest, graph: FlowGraph, session: Session, hints: list[Sizes]) -> Variant:
    half = evolve(session, budget=session.budget / 2)  # two builds may be tuned
    offloaded = request.build(graph, session.target).variant
    if not (samples := [each for each in find_samples(session, graph, offloaded, hints) if each.is_timed]):
        return offloaded

    def build(placed: FlowGraph, is_tuned: bool) -> Variant:
        return _tune_kernels(request, placed, half, hints) if is_tuned else request.build(placed, half.target).variant

    return place(graph, build, lambda variants: time_steps(session, samples, variants))


def _tune_kernels(request: TuningRequest, graph: FlowGraph, session: Session, hints: list[Sizes]) -> Variant:
    built = request.build(graph, session.target)
    session, plan = evolve(session), built.variant.plan  # its clock starts now, with nothing spent
    with built.context:
        samples = find_samples(session, graph, built.variant, hints)
        if not (timed := [each for each in samples if each.is_timed]):
            return built.variant
        kernels = dict.fromkeys(kernel for each in timed for kernel in each.kernel_sizes)
        searches = [KernelSearch(session, plan, samples, kernel, *built.kernels[kernel]) for kernel in kernels]
        _search_kernels(session, searches, request.space, (1 - _GRAPH_SHARE) * session.budget)

        seconds = min(_SECONDS_A_SAMPLE, _GRAPH_SHARE * session.budget / 2 / len(timed))  # the other half compiles
        return GraphSearch(session, built, searches, timed, seconds).best_variant()


def _search_kernels(session: Session, searches: Sequence[KernelSearch], space: int, budget: float) -> None:
    """Space 1 for every kernel, the heaviest first; and then what space 2 adds."""
    ranked = sorted(searches, key=KernelSearch.work, reverse=True)
    configs = {search: list_configs(search.fusion, session.target, space) for search in ranked}
    total = sum(len(own) for spaces in configs.values() for own in spaces)
    with progress("tuning", total, "candidates") as advance:
        passed = shown = 0
        for level in range(space):
            for search, spaces in configs.items():
                deadline = min(budget, session.spent + _SECONDS_A_KERNEL) if level == 0 else budget
                for done, _ in enumerate(search.search(spaces[level], deadline), passed + 1):
                    # The bar follows whichever will end the search, so that its time left is right.
                    reached = max(done, int(total * min(1, session.spent / budget)))
                    advance(reached - shown)
                    shown = reached
                passed += len(spaces[level])
