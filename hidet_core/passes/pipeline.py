"""Building a graph, from top to bottom. This module is also the core's own plugin."""

import threading
from collections.abc import Mapping

from hidet_core.build.backend import Backend, find_backend
from hidet_core.build.progress import progress
from hidet_core.build.schedule import describe, find_schedule
from hidet_core.build.target import Target
from hidet_core.errors import HidetValueError, UnsupportedError, blame, suggest
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.lowering import Group, Kernel, lower
from hidet_core.graph.operator import Operator
from hidet_core.graph.pipeline import Pipeline
from hidet_core.graph.prepare import split_weights
from hidet_core.ir.fusion import Fusion, structure
from hidet_core.passes.context import PassContext
from hidet_core.passes.fuse import fuse
from hidet_core.passes.manager import specialize
from hidet_core.plugin.hooks import hookimpl
from hidet_core.plugin.option import get_num_threads
from hidet_core.runtime.compiled_graph import CompiledGraph
from hidet_core.runtime.plan import THREADS
from hidet_core.runtime.weights import Preparation
from hidet_core.tensor.device import HOST, Device
from hidet_core.tensor.tensor import Tensor

_REMEMBERED_OPERATORS = 256


class _Kernels:
    """Schedules each distinct fusion, and generates its code, once."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend, self._target = backend, target
        self.distinct: dict[object, Kernel] = {}

    def __call__(self, fusion: Fusion) -> Kernel:
        key = fusion.fingerprint()
        if key not in self.distinct:
            task, target = fusion.task, self._target
            if (found := find_schedule(task, target)) is None:
                raise UnsupportedError(f"no schedule for {target.backend} can run the task {task.name!r}")
            with blame(describe(found, task)):
                code = self._backend.generate(fusion, found.record.implement(task, target), target)
            self.distinct[key] = Kernel(len(self.distinct), found.plugin, code)
        return self.distinct[key]


def _device(graph: FlowGraph) -> Device:
    devices = {x.device for x in graph.inputs + graph.outputs}
    if len(devices) > 1:
        raise HidetValueError(f"a graph runs on one device, but this has {', '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else HOST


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


def build(graph: FlowGraph, arch: str | None = None, donate: Mapping[str, str] | None = None) -> CompiledGraph:
    device = _device(graph)
    backend = find_backend(device.kind)
    target = backend.target(arch)
    donated = _donations(graph, donate or {})
    if THREADS in set(graph.signature().symbols):
        raise HidetValueError(f"the size name {THREADS.name!r} is reserved")

    split = split_weights(specialize(graph, target))
    main_parts, prepare_parts = fuse(split.main, target), fuse(split.prepare, target)

    kernels = _Kernels(backend, target)
    groups = sum(isinstance(part, Group) for part in main_parts + prepare_parts)
    with progress("generating", groups, "steps") as advance:

        def kernel_for(fusion: Fusion) -> Kernel:
            advance(1)
            return kernels(fusion)

        plan, needed = lower(split.main, main_parts, kernel_for, donated)
        prepare_plan, literals = lower(split.prepare, prepare_parts, kernel_for, {})
    with progress("compiling", len(kernels.distinct), "kernels") as advance:
        library = backend.compile([kernel.code for kernel in kernels.distinct.values()], target, advance)

    position = {stand_in: i for i, stand_in in enumerate(split.stand_ins)}
    picks = tuple(position.get(weight, weight) for weight in needed)
    preparation = Preparation(prepare_plan, tuple(literals), picks)
    return CompiledGraph(plan, library, preparation, split.weights, backend.memory, device, get_num_threads())


_eager: dict[object, CompiledGraph] = {}
_eager_lock = threading.Lock()


def execute(op: Operator) -> list[Tensor]:
    """Run one operator on its concrete inputs, as a graph of its own."""
    definition = op.task and structure([op.task.inputs, op.task.outputs])
    types = tuple((x.shape, x.dtype) for x in op.inputs)
    key = type(op), repr(op.attrs), types, definition, op.device, get_num_threads()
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
    return [Pipeline(build, execute)]
