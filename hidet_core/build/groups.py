"""What fusion makes of a graph, and the copies that its in-place updates and its outputs need."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from attrs import evolve, frozen

from hidet_core.graph.control import LoopOp
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import ControlOp
from hidet_core.ir.compute import compute, tensor_input
from hidet_core.ir.fusion import Fusion
from hidet_core.ir.shapes import ravel
from hidet_core.ir.task import Task
from hidet_core.ir.traverse import loads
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

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.input,)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)


@frozen(eq=False)
class Control:
    """An operator for the plan's program to carry out."""

    op: ControlOp

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.op.inputs)

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return self.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self.op.outputs)


Work: TypeAlias = Group | Control
Part: TypeAlias = Group | Control | View


def copy_of(source: Tensor) -> Group:
    x = tensor_input("x", source.dtype, [source.size])
    y = compute("y", x.shape, lambda i: x[i])
    fusion = Fusion(Task("copy", [x], [y]), (x,), (y,), {x: x, y: y}, {}, {})
    return Group("copy", (), fusion, (source,), (Tensor(source.shape, source.dtype, source.device),))


def _update_in_place(
    graph: FlowGraph, work: list[Work], root: Callable[[Tensor], Tensor], spare: Iterable[int]
) -> tuple[list[Work], dict[Tensor, Tensor]]:
    """The work, with a copy before each scatter whose base must survive; and whose memory each scatter writes.

    `spare` are the positions of the inputs that may be overwritten.
    """
    last_read = {root(x): step for step, part in enumerate(work) for x in part.reads}
    last_read |= dict.fromkeys(map(root, graph.outputs), len(work))
    ours = {y for part in work for y in part.outputs} | {graph.inputs[position] for position in spare}
    result: list[Work] = []
    homes: dict[Tensor, Tensor] = {}
    for step, part in enumerate(work):
        if isinstance(part, Group) and part.base is not None:
            base = root(part.base)
            if base not in ours or last_read[base] > step or base in map(root, part.inputs):
                result.append(evolve(copy_of(part.base), sources=part.sources))
                base = result[-1].outputs[0]
            homes[part.outputs[0]] = homes.get(base, base)
            result.append(evolve(part, base=base))
        else:
            result.append(part)
    return result, homes


def _may_overwrite(groups: Sequence[Work], result: Tensor, victim: Tensor, root: Callable[[Tensor], Tensor]) -> bool:
    """Whether the kernel that computes `result` can put it where `victim` is."""
    step = next(i for i, group in enumerate(groups) if result in group.outputs)
    if any(root(x) is victim for group in groups[step + 1 :] for x in group.reads):
        return False
    if not isinstance(group := groups[step], Group):
        return victim not in map(root, group.reads)
    fusion = group.fusion
    readers = {node for node, x in zip(fusion.inputs, group.inputs, strict=True) if root(x) is victim}
    if not readers:
        return True
    formula = fusion.task.formula
    if formula is None or fusion.prologues or fusion.epilogues:
        return False
    own = ravel(formula.axes, formula.shape)
    reads = [load for load in loads(formula.value) if fusion.direct[load.tensor] in readers]
    return all(ravel(load.indices, load.tensor.shape) is own for load in reads)


def _place_outputs(
    graph: FlowGraph, groups: list[Work], root: Callable[[Tensor], Tensor], donated: Mapping[int, int]
) -> dict[Tensor, int]:
    """The output position of each tensor that is computed straight into one. Appends copies where none can be."""
    # A loop swaps and grows the memory of its results, so it cannot be told where to put them.
    loops = {part for part in groups if isinstance(part, Control) and isinstance(part.op, LoopOp)}
    computed = {y for part in groups if part not in loops for y in part.outputs}

    def copied(source: Tensor) -> Tensor:
        groups.append(copy_of(source))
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


def arrange(
    graph: FlowGraph, parts: Sequence[Part], donated: Mapping[int, int], carried: int = 0
) -> tuple[list[Work], Callable[[Tensor], Tensor], dict[Tensor, int]]:
    """The work with the copies that it needs, the tensor whose memory each tensor is, and where the outputs go.

    The first `carried` inputs of a loop's body may be overwritten, and may stay in place as its first outputs.
    """
    roots: dict[Tensor, Tensor] = {}
    for part in parts:
        if isinstance(part, View):
            roots[part.output] = roots.get(part.input, part.input)

    def viewed(tensor: Tensor) -> Tensor:
        return roots.get(tensor, tensor)

    work: list[Work] = [part for part in parts if not isinstance(part, View)]
    work, homes = _update_in_place(graph, work, viewed, [*donated.values(), *range(carried)])

    def root(tensor: Tensor) -> Tensor:
        return homes.get(viewed(tensor), viewed(tensor))

    staying = {i: i for i in range(carried) if root(graph.outputs[i]) is graph.inputs[i]}
    return work, root, _place_outputs(graph, work, root, {**donated, **staying})
