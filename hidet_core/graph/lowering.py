"""From fused groups of operators to a Plan: give every tensor a buffer, and every group a kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from attrs import evolve, frozen

from hidet_core.build.backend import KernelCode
from hidet_core.build.memory import Lifetime, assign_slots
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.ir.compute import compute, tensor_input
from hidet_core.ir.fusion import Fusion
from hidet_core.ir.shapes import ravel
from hidet_core.ir.task import Task
from hidet_core.ir.traverse import loads
from hidet_core.runtime.plan import THREADS, Plan, Step
from hidet_core.runtime.signature import specs_of
from hidet_core.tensor.tensor import Tensor


@frozen(eq=False)
class Group:
    """Operators that run as one kernel, reading `inputs` and writing `outputs`.

    If there is a `base`, the kernel is a scatter, and expects to find that tensor's values in its output.
    """

    name: str
    sources: tuple[str, ...]
    fusion: Fusion
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    base: Tensor | None = None

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return self.inputs if self.base is None else (*self.inputs, self.base)


@frozen(eq=False)
class View:
    """`output` is the memory of `input` under another shape. It costs nothing."""

    input: Tensor
    output: Tensor


@frozen
class Kernel:
    """The library's kernel number `index`, written by the `schedule` of the plugin `provider`."""

    index: int
    provider: str
    code: KernelCode
    schedule: str = ""


KernelFor: TypeAlias = Callable[[Fusion], Kernel]


def _copy(source: Tensor) -> Group:
    x = tensor_input("x", source.dtype, [source.size])
    y = compute("y", x.shape, lambda i: x[i])
    fusion = Fusion(Task("copy", [x], [y]), (x,), (y,), {x: x, y: y}, {}, {})
    return Group("copy", (), fusion, (source,), (Tensor(source.shape, source.dtype, source.device),))


def _update_in_place(
    graph: FlowGraph, groups: list[Group], root: Callable[[Tensor], Tensor], donated: Mapping[int, int]
) -> tuple[list[Group], dict[Tensor, Tensor]]:
    """The groups, with a copy before each scatter whose base must survive; and whose memory each scatter writes."""
    last_read = {root(x): step for step, group in enumerate(groups) for x in group.reads}
    last_read |= dict.fromkeys(map(root, graph.outputs), len(groups))
    ours = {y for group in groups for y in group.outputs} | {graph.inputs[position] for position in donated.values()}
    result: list[Group] = []
    homes: dict[Tensor, Tensor] = {}
    for step, group in enumerate(groups):
        if group.base is not None:
            base = root(group.base)
            if base not in ours or last_read[base] > step or base in map(root, group.inputs):
                result.append(_copy(group.base))
                base = result[-1].outputs[0]
            homes[group.outputs[0]] = homes.get(base, base)
            result.append(evolve(group, base=base))
        else:
            result.append(group)
    return result, homes


def _may_overwrite(groups: Sequence[Group], result: Tensor, victim: Tensor, root: Callable[[Tensor], Tensor]) -> bool:
    """Whether the kernel that computes `result` can put it where `victim` is."""
    step = next(i for i, group in enumerate(groups) if result in group.outputs)
    if any(root(x) is victim for group in groups[step + 1 :] for x in group.reads):
        return False
    fusion = groups[step].fusion
    readers = {node for node, x in zip(fusion.inputs, groups[step].inputs, strict=True) if root(x) is victim}
    if not readers:
        return True
    formula = fusion.task.formula
    if formula is None or fusion.prologues or fusion.epilogues:
        return False
    own = ravel(formula.axes, formula.shape)
    reads = [load for load in loads(formula.value) if fusion.direct[load.tensor] in readers]
    return all(ravel(load.indices, load.tensor.shape) is own for load in reads)


def _place_outputs(
    graph: FlowGraph, groups: list[Group], root: Callable[[Tensor], Tensor], donated: Mapping[int, int]
) -> dict[Tensor, int]:
    """The output position of each tensor that is computed straight into one. Appends copies where none can be."""
    computed = {y for group in groups for y in group.outputs}

    def copied(source: Tensor) -> Tensor:
        groups.append(_copy(source))
        return groups[-1].outputs[0]

    # Each output needs memory of its own, even if it is an input, a weight or another output.
    results: dict[Tensor, int] = {}
    for position, output in enumerate(graph.outputs):
        source = root(output)
        if position not in donated or source is not graph.inputs[donated[position]]:
            results[source if source in computed and source not in results else copied(source)] = position
    # A donated input is overwritten only when nothing can read it any more.
    for result, position in list(results.items()):
        if position in donated and not _may_overwrite(groups, result, graph.inputs[donated[position]], root):
            results[copied(result)] = results.pop(result)
    return results


def lower(
    graph: FlowGraph, parts: Sequence[Group | View], kernel_for: KernelFor, donated: Mapping[int, int]
) -> tuple[Plan, list[Tensor]]:
    """The plan that runs `parts` in order, and the constants that it takes as weights."""
    roots: dict[Tensor, Tensor] = {}
    for part in parts:
        if isinstance(part, View):
            roots[part.output] = roots.get(part.input, part.input)

    def viewed(tensor: Tensor) -> Tensor:
        return roots.get(tensor, tensor)

    groups, homes = _update_in_place(graph, [part for part in parts if isinstance(part, Group)], viewed, donated)

    def root(tensor: Tensor) -> Tensor:
        return homes.get(viewed(tensor), viewed(tensor))

    results = _place_outputs(graph, groups, root, donated)
    kernels = [kernel_for(group.fusion) for group in groups]

    buffers: dict[object, int] = {x: i for i, x in enumerate(graph.inputs)}
    buffers |= {y: len(graph.inputs) + position for y, position in results.items()}
    weights = list(dict.fromkeys(root(x) for group in groups for x in group.inputs if root(x).storage is not None))
    first_weight = len(graph.inputs) + len(graph.outputs)
    buffers |= {weight: first_weight + i for i, weight in enumerate(weights)}

    # A kernel's scratch memory is keyed by its group, and lives for that one step.
    arguments: list[list[object]] = []
    lifetimes: dict[object, Lifetime] = {}
    for step, (group, kernel) in enumerate(zip(groups, kernels, strict=True)):
        arguments.append([*map(root, group.inputs + group.outputs)])
        for tensor in map(root, group.inputs + group.outputs):
            if tensor not in buffers:
                first = lifetimes[tensor].first if tensor in lifetimes else step
                lifetimes[tensor] = Lifetime(tensor.nbytes, first, step)
        if kernel.code.workspace_bytes != 0:
            arguments[-1].append(group)
            lifetimes[group] = Lifetime(kernel.code.workspace_bytes, step, step)
    assigned, slots = assign_slots(list(lifetimes.values()))
    buffers |= {key: first_weight + len(weights) + slot for key, slot in zip(lifetimes, assigned, strict=True)}

    signature = graph.signature()
    sizes = [symbol for kernel in kernels for symbol in kernel.code.symbols if symbol is not THREADS]
    signature.require_decided([*sizes, *(y.size for group in groups for y in group.outputs)])
    positions = {symbol: i for i, symbol in enumerate((THREADS, *signature.symbols))}
    steps = tuple(
        Step(
            group.name,
            kernel.provider,
            group.sources,
            kernel.index,
            tuple(buffers[key] for key in keys),
            tuple(positions[symbol] for symbol in kernel.code.symbols),
            specs_of(group.inputs, "input"),
            specs_of(group.outputs, "output"),
            group.fusion.task.flops,
            kernel.schedule,
        )
        for group, kernel, keys in zip(groups, kernels, arguments, strict=True)
    )
    return Plan(signature, tuple(slots), steps, dict(donated)), weights
