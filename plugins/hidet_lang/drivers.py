"""Building one task, with no graph around it."""

from collections.abc import Sequence

from hidet_core import (
    CompiledGraph,
    Device,
    FlowGraph,
    HidetTypeError,
    Operator,
    Task,
    Tensor,
    TensorSpec,
    UnsupportedError,
    as_device,
    find_backend,
    option,
    recording,
)
from hidet_core.ir import ScatterCompute, Symbol
from hidet_lang.handwritten import HandwrittenTask, with_own_kernels
from hidet_lang.runtime.arguments import size_input
from hidet_lang.runtime.module import cache_home
from hidet_lang.runtime.task import CompiledTask
from hidet_lang.runtime.views import each_alternative, each_step, open_sizes, task_functions


class _TaskOp(Operator):
    effectful = True  # so that it is one kernel, even if it is a view or has no inputs


def _graph_of(tasks: Sequence[Task], sizes: Sequence[Symbol], device: Device) -> FlowGraph:
    """The tasks side by side, on the same inputs and then on those that carry `sizes`."""
    specs = [*_specs(tasks[0]), *(size_input(symbol)[1] for symbol in sizes)]
    inputs = [Tensor(spec.shape, spec.dtype, device) for spec in specs]
    with recording():
        ops = [_TaskOp(inputs[: len(task.inputs)], {"device": device}, task) for task in tasks]
    graph = FlowGraph([y for op in ops for y in op.outputs], inputs)
    graph.input_names = [spec.name for spec in specs]
    graph.output_names = [node.name for task in tasks for node in task.outputs]
    return graph


def _specs(task: Task) -> list[TensorSpec]:
    return [TensorSpec(node.name, node.dtype, node.shape) for node in task.inputs]


def build_task(
    task: Task, target: Device | str = "cuda", load: bool = True, *, arch: str | None = None
) -> CompiledTask:
    """Compile a task for a device, under `option.search_space`. If it brings several candidates, they are tuned.

    Unless `load`, the result may be for hardware that this machine lacks, and then it can only be saved.
    """
    if not isinstance(task, Task):
        raise HidetTypeError(f"build_task takes a Task, not {type(task).__name__}; an operator's is op.task")
    if isinstance(task.primitive, ScatterCompute):
        raise UnsupportedError(
            f"the task {task.name!r} is a scatter, which is a copy and a kernel; build it in a graph"
        )
    device = as_device(target)
    backend = find_backend(device.kind)
    sizes = open_sizes(_specs(task), [*task.symbols, *(guard.condition for guard in task.guards)])
    task = with_own_kernels(task, device.kind)
    own = task.candidates() if isinstance(task, HandwrittenTask) else []
    space = max(option.get_search_space(), int(len(own) > 1 and backend.can_run(backend.target(arch))))
    variant = _graph_of([task], sizes, device).build(space=space, arch=arch).variant
    # The tuner keeps only the kernels that win somewhere, and each of a task's own is to have a launch function.
    if len(own) > 1:
        candidates = each_step(_graph_of(own, sizes, device).build(arch=arch).variant)
    else:
        candidates = each_alternative(variant)
    compiled = CompiledTask._of(
        task_functions(variant, candidates, len(sizes), device, option.get_num_threads()), cache_home
    )
    if load:
        compiled._check_hardware()
    return compiled


def build_flow_graph(graph: FlowGraph, *, space: int = 0) -> CompiledGraph:
    """The same as `graph.build(space=space)`."""
    if not isinstance(graph, FlowGraph):
        raise HidetTypeError(f"build_flow_graph takes a FlowGraph, not {type(graph).__name__}; see trace_from")
    return graph.build(space=space)
