"""Building a graph, from top to bottom. This module is also the core's own plugin."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from attrs import evolve

from hidet_core.build.backend import Backend, KernelCode, find_backend
from hidet_core.build.executors import register_executor as register_executor
from hidet_core.build.fuse import fuse
from hidet_core.build.lowering import Group, Kernel, lower
from hidet_core.build.placement import as_calls, composites_in, place
from hidet_core.build.prepare import Split, split_weights
from hidet_core.build.program_lowering import lower_program
from hidet_core.build.progress import progress
from hidet_core.build.schedule import describe, find_schedule
from hidet_core.build.search import Search, TypicalSizes, plan_search
from hidet_core.errors import HidetTypeError, HidetValueError, UnsupportedError, blame, suggest
from hidet_core.graph.composite import ExternalTask
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import Operator
from hidet_core.graph.outline import outline
from hidet_core.graph.parameters import has_values
from hidet_core.graph.pipeline import Pipeline
from hidet_core.graph.replay import replay
from hidet_core.graph.scopes import all_graphs, has_control
from hidet_core.graph.sizes import is_late
from hidet_core.ir.fusion import Fusion, structure
from hidet_core.ir.target import Target
from hidet_core.passes.context import PassContext, derived_context
from hidet_core.passes.manager import specialize
from hidet_core.passes.partition import declined_in
from hidet_core.plugin.hooks import hookimpl
from hidet_core.plugin.option import get_num_threads
from hidet_core.runtime.compiled_graph import CompiledGraph
from hidet_core.runtime.pattern_table import find_table
from hidet_core.runtime.plan import NO_KERNEL, THREADS, Library, Plan
from hidet_core.runtime.program import DRAWS, ENTROPY, NEEDS_PROGRAM
from hidet_core.runtime.signature import specs_of
from hidet_core.runtime.variant import Variant
from hidet_core.runtime.weights import Preparation
from hidet_core.tensor.device import HOST
from hidet_core.tensor.tensor import Tensor

Archs: TypeAlias = str | Sequence[str] | None

_REMEMBERED_OPERATORS = 256
# The weights, their packed forms, and the steps between.
_PREPARING_PEAK = 3


class _Kernels:
    """Schedules each distinct fusion, and generates its code, once."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self.backend, self.target = backend, target
        self.distinct: dict[object, Kernel] = {}
        self.generated: list[tuple[Fusion, KernelCode]] = []

    def __call__(self, fusion: Fusion) -> Kernel:
        if isinstance(external := fusion.task, ExternalTask):
            code = KernelCode(None, (THREADS, *external.symbols))
            return Kernel(NO_KERNEL, find_table(external.attrs["library"]).plugin, code)
        key = fusion.fingerprint()
        if key not in self.distinct:
            task, target = fusion.task, self.target
            if (found := find_schedule(task, target)) is None:
                raise UnsupportedError(f"no schedule for {target.backend} can run the task {task.name!r}")
            with blame(describe(found, task)):
                code = self.backend.generate(fusion, found.record.implement(task, target), target)
            self.distinct[key] = Kernel(len(self.distinct), found.plugin, code, found.record.name)
            self.generated.append((fusion, code))
        return self.distinct[key]


def _donations(graph: FlowGraph, donate: Mapping[str, str]) -> dict[int, int]:
    donated: dict[int, int] = {}
    for giver, taker in donate.items():
        for name, names, role in (giver, graph.input_names, "input"), (taker, graph.output_names, "output"):
            if name not in names:
                raise HidetValueError(f"donate names {name!r}, which is not an {role}; {suggest(str(name), names)}")
        source, position = graph.input_names.index(giver), graph.output_names.index(taker)
        x, y = graph.inputs[source], graph.outputs[position]
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise HidetValueError(f"cannot donate {giver!r}, {x.signature()}, to {taker!r}, {y.signature()}")
        if donated.setdefault(position, source) != source:
            raise HidetValueError(f"two inputs are donated to the output {taker!r}")
    return donated


def _compile(
    graphs: Sequence[tuple[FlowGraph, Mapping[int, int]]], kernels: _Kernels
) -> tuple[list[tuple[Plan, list[Tensor]]], Library]:
    """For each graph and its donations, a plan and the constants that it reads; and one library for them all."""
    backend, target = kernels.backend, kernels.target
    fused = {each: fuse(each, target) for graph, _ in graphs for each in all_graphs(graph)}
    total = sum(isinstance(part, Group) for parts in fused.values() for part in parts)
    with progress("generating", total, "steps") as advance:

        def kernel_for(fusion: Fusion) -> Kernel:
            advance(1)
            return kernels(fusion)

        plans = [
            lower_program(graph, fused, kernel_for, donated)
            if has_control(graph)
            else lower(graph, fused[graph], kernel_for, donated)
            for graph, donated in graphs
        ]
    with progress("compiling", len(kernels.distinct), "kernels") as advance:
        return plans, backend.compile([code for _, code in kernels.generated], target, advance)


def _spares_the_device(graph: FlowGraph, split: Split, backend: Backend) -> bool:
    """Whether the host prepares the weights, so that the device never holds both them and their packed forms."""
    if (device := graph.device) == HOST or not split.prepare.nodes:
        return False
    asked = (PassContext.current().configs | graph.configs).get("reduce_cuda_compile_mem")
    if asked is not None:
        return bool(asked)
    free = backend.memory.free_bytes(device)
    return free is not None and _PREPARING_PEAK * sum(x.nbytes for x in split.weights) > free


def _build_variant(
    graph: FlowGraph, backend: Backend, target: Target, donated: Mapping[int, int], search: Search | None
) -> Variant:
    split = split_weights(specialize(as_calls(graph), target))
    given = tuple(weight if has_values(weight) else None for weight in split.weights)
    awaits_parameters, runs_here = any(weight is None for weight in given), backend.can_run(target)
    main, prepare = (split.main, donated), (split.prepare, dict[int, int]())
    kernels, context = _Kernels(backend, target), derived_context(graph.configs | {"target": target})

    with context:
        if awaits_parameters or (runs_here and not _spares_the_device(graph, split, backend)):
            [(plan, needed), (prepare_plan, literals)], library = _compile([main, prepare], kernels)
            preparer, where = library, graph.device
        else:  # a definition means the same on every back end, so the host can pack weights for any
            host = find_backend(HOST.kind)
            [(plan, needed)], library = _compile([main], kernels)
            [(prepare_plan, literals)], preparer = _compile([prepare], _Kernels(host, host.target(None)))
            where = HOST

    position = {stand_in: i for i, stand_in in enumerate(split.stand_ins)}
    picks = tuple(position.get(weight, weight) for weight in needed)
    preparation = Preparation(prepare_plan, given, tuple(literals), picks)
    specs, declined = specs_of(needed, "weight"), tuple(declined_in(graph))
    variant = Variant(target.arch, plan, library, None, specs, None, None, declined=declined)
    if not runs_here:
        variant.lacking = backend.lacking(variant.binary()) or "the hardware"
    if awaits_parameters:
        variant.preparation = evolve(preparation, given=tuple(x if x is None else x.copy() for x in given))
    else:
        variant.weights = tuple(preparation.run({}, preparer, where, get_num_threads()))
    if search is None:
        return variant
    if plan.program is not None:
        warnings.warn(f"the graph is not tuned: it has {NEEDS_PROGRAM}", RuntimeWarning, stacklevel=1)
        return variant

    from hidet_core.build.tuning.tuner import tune  # noqa: PLC0415 - most builds never need it

    with context:
        return tune(variant, kernels.generated, backend, target, graph.device, search)


def _build_for(
    graph: FlowGraph, backend: Backend, target: Target, donated: Mapping[int, int], search: Search | None
) -> Variant:
    if search is None or has_control(graph) or not composites_in(graph):
        return _build_variant(graph, backend, target, donated, search)

    from hidet_core.build.tuning.whole import step_timer  # noqa: PLC0415 - most builds never need it

    half = evolve(search, budget=search.budget and search.budget / 2)  # two builds may be tuned
    with step_timer(backend, target, graph.device, search) as timer:
        return place(
            graph, lambda g, tuned: _build_variant(g, backend, target, donated, half if tuned else None), timer
        )


def find_targets(backend: Backend, arch: Archs) -> list[Target]:
    """One for each name. Several are given as a sequence, or with commas between them."""
    names = arch.split(",") if isinstance(arch, str) else [arch] if arch is None else arch
    if not isinstance(names, list | tuple) or not names:
        raise HidetTypeError(f"arch must be a name or a list of names, not {arch!r}")
    return list(dict.fromkeys(backend.target(name.strip() if isinstance(name, str) else name) for name in names))


def build(
    graph: FlowGraph,
    arch: Archs = None,
    donate: Mapping[str, str] | None = None,
    *,
    space: int = 0,
    typical_sizes: TypicalSizes | None = None,
) -> CompiledGraph:
    device = graph.device
    backend = find_backend(device.kind)
    targets = find_targets(backend, arch)
    donated = _donations(graph, donate or {})
    for symbol in graph.signature().symbols:
        if symbol in {THREADS, DRAWS, ENTROPY} or (is_late(symbol) and has_control(graph)):
            raise HidetValueError(f"the size name {symbol.name!r} is reserved")
    configs = PassContext.current().configs | graph.configs
    search = plan_search(space, typical_sizes, graph.signature(), configs, backend, targets, device, arch is not None)
    variants = [_build_for(graph, backend, target, donated, search) for target in targets]
    return CompiledGraph(variants, device, get_num_threads(), str(graph), outline(graph))


_eager: dict[object, CompiledGraph] = {}
_eager_lock = threading.Lock()


def execute(op: Operator) -> list[Tensor]:
    """Run one operator on its concrete inputs, as a graph of its own."""
    definition = op.task and structure([op.task.inputs, op.task.outputs])
    types = tuple((x.shape, x.dtype) for x in op.inputs)
    key = type(op), type(op.task), repr(op.attrs), types, definition, op.device, get_num_threads()
    if (compiled := _eager.get(key)) is None:
        symbols = [Tensor(x.shape, x.dtype, x.device) for x in op.inputs]
        with PassContext():
            compiled = build(FlowGraph(op.with_inputs(symbols).outputs, symbols))
        with _eager_lock:
            if len(_eager) >= _REMEMBERED_OPERATORS:
                del _eager[next(iter(_eager))]
            if not compiled.weights:  # with no inputs, the result itself would be kept as a weight
                _eager[key] = compiled
    return compiled.run_async(op.inputs)


@hookimpl
def register_pipeline() -> list[Pipeline]:
    return [Pipeline(build, execute, replay)]
