"""From fused groups of operators to a Plan: give every tensor a buffer, and every group a kernel.

A *stretch* is a run of kernels between two control operators. Its blocks are allocated before it starts, so a back
end can launch it whole. Each subgraph is lowered as a graph is:

If      Both branches compute straight into the buffers of the operator's outputs.
Loop    A carried value has two buffers, which swap after each trip; one, if the body updates it in place.
        A row is computed straight into its place in the stack.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

from attrs import evolve, frozen

from hidet_core.build.backend import KernelCode
from hidet_core.build.groups import Control, Group, Part, Work, arrange, copy_of
from hidet_core.build.memory import Lifetime, assign_slots
from hidet_core.graph.control import BindOp, DrawOp, IfOp, LoopOp
from hidet_core.graph.external import ExternalTask
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import ControlOp
from hidet_core.graph.scopes import all_graphs, all_operators
from hidet_core.graph.sizes import data_dependent_dims, new_size
from hidet_core.ir import primitives
from hidet_core.ir.expr import Dim, Symbol, as_expr, logical_and, logical_or
from hidet_core.ir.fusion import Fusion
from hidet_core.ir.guards import Guard
from hidet_core.ir.traverse import symbols_in
from hidet_core.runtime import program
from hidet_core.runtime.plan import THREADS, Plan, Step
from hidet_core.runtime.program import DRAWS, ENTROPY, Block, Instruction, Program
from hidet_core.runtime.signature import specs_of
from hidet_core.tensor.tensor import Tensor


@frozen
class Kernel:
    """The library's kernel number `index`, written by the `schedule` of the plugin `provider`."""

    index: int
    provider: str
    code: KernelCode
    schedule: str = ""


KernelFor: TypeAlias = Callable[[Fusion], Kernel]
Parts: TypeAlias = Mapping[FlowGraph, Sequence[Part]]


@frozen(eq=False)
class _Place:
    """Where a tensor goes: memory that is `fixed` on entry, a row of the `stack` at `index`, or the buffer's block."""

    buffer: int
    fixed: bool = False
    stack: int | None = None
    index: Dim = 0


def _allocations(needs: Iterable[tuple[_Place, Dim, tuple[str, ...]]]) -> list[Instruction]:
    """Make each place hold the most bytes that are asked of it. Each request names the model's nodes behind it."""
    sizes: defaultdict[_Place, dict[Dim, tuple[str, ...]]] = defaultdict(dict)
    for place, nbytes, sources in needs:
        if not place.fixed:
            sizes[place].setdefault(nbytes, sources)
    block: list[Instruction] = []
    for place, asked in sizes.items():
        nbytes, sources = reduce(primitives.max, asked), tuple(dict.fromkeys(itertools.chain(*asked.values())))
        if place.stack is None:
            block.append(program.Allocate(place.buffer, nbytes, sources))
        else:
            block.append(program.Append(place.buffer, place.stack, place.index, nbytes, sources))
    return block


class _Lowering:
    def __init__(self, graph: FlowGraph, parts: Parts, kernel_for: KernelFor) -> None:
        self._graph, self._parts, self._kernel_for = graph, parts, kernel_for
        self.steps: list[Step] = []
        self.slots: list[tuple[Dim, ...]] = []
        self.used: list[Dim] = []
        self.positions = {symbol: i for i, symbol in enumerate((THREADS, *graph.signature().symbols))}
        self._on_entry = set(self.positions)

        first = len(graph.inputs) + len(graph.outputs)
        reads = [x for each in all_graphs(graph) for part in parts[each] for x in part.reads]
        reads += [y for each in all_graphs(graph) for y in each.outputs]
        constants = dict.fromkeys(x for x in reads if x.storage is not None)
        self.weights = {weight: first + i for i, weight in enumerate(constants)}
        self._first_slot = first + len(self.weights)

    def _slot(self, sizes: tuple[Dim, ...] | None = None) -> _Place:
        """A new one: in the workspace if its tenants' `sizes` are given, and otherwise a block."""
        self.slots.append(sizes or (0,))
        return _Place(self._first_slot + len(self.slots) - 1, fixed=sizes is not None)

    def _symbols(self, *symbols: Symbol) -> tuple[Symbol, ...]:
        for symbol in symbols:
            self.positions.setdefault(symbol, len(self.positions))
        return symbols

    def _place(
        self, graph: FlowGraph, stretches: Sequence[Sequence[Work]], needs: Callable[[Work], Mapping[object, Dim]]
    ) -> dict[object, _Place]:
        """A slot for all that `needs` memory in some part of the work."""
        lifetimes: dict[object, Lifetime] = {}
        spans: list[range] = []  # for each step, those of its stretch
        for stretch in stretches:
            span = range(len(spans), len(spans) + len(stretch))
            spans += [span] * len(stretch)
            for step, part in zip(span, stretch, strict=True):
                for key, nbytes in needs(part).items():
                    lifetimes[key] = Lifetime(nbytes, lifetimes[key].first if key in lifetimes else step, step)

        # A subgraph's sizes mean nothing unless it runs, and a loop swaps and grows the memory of its results.
        known = self._on_entry if graph is self._graph else set()
        looped = {y for op in graph.nodes if isinstance(op, LoopOp) for y in op.outputs}
        fixed, growing = {}, {}
        for key, life in lifetimes.items():
            if key not in looped and known.issuperset(symbols_in([life.nbytes])):
                fixed[key] = life
            else:  # allocating loses a block's contents, so one that is in use as a stretch starts sits that out
                span = spans[life.last]
                growing[key] = life if life.first in span else evolve(life, last=span[-1])

        homes: dict[object, _Place] = {}
        for group in fixed, growing:
            assigned, sizes = assign_slots(list(group.values()))
            slots = [self._slot(each if group is fixed else None) for each in sizes]
            homes |= {key: slots[slot] for key, slot in zip(group, assigned, strict=True)}
        return homes

    def scope(
        self,
        graph: FlowGraph,
        inputs: Sequence[int],
        places: Sequence[_Place],
        guards: Sequence[Guard],
        bound: frozenset[Symbol],
        donated: Mapping[int, int] = {},
        carried: int = 0,
    ) -> tuple[list[Instruction], set[int]]:
        """A graph's instructions, given the data-dependent dims that are `bound`; and the outputs that it places."""
        work, root, results = arrange(graph, self._parts[graph], donated, carried)
        work.sort(key=lambda part: not (isinstance(part, Control) and isinstance(part.op, DrawOp)))  # seeds come first
        stretches = [list(run) for _, run in itertools.groupby(work, lambda part: isinstance(part, Group) or part)]
        kernels = {part: self._kernel_for(part.fusion) for part in work if isinstance(part, Group)}
        homes: dict[object, _Place] = {x: _Place(buffer, True) for x, buffer in zip(graph.inputs, inputs, strict=True)}
        homes |= {x: _Place(self.weights[x], True) for part in work for x in map(root, part.reads) if x in self.weights}
        homes |= {y: places[position] for y, position in results.items()}

        def needs(part: Work) -> dict[object, Dim]:
            """A kernel's scratch memory is keyed by its group, and lives for that one step."""
            found: dict[object, Dim] = {x: x.nbytes for x in map(root, part.inputs + part.outputs) if x not in homes}
            scratch = kernels[part].code.workspace_bytes if isinstance(part, Group) else 0
            return found if scratch == 0 else found | {part: scratch}

        homes |= self._place(graph, stretches, needs)

        def home(key: Tensor | Group) -> _Place:
            return homes[root(key) if isinstance(key, Tensor) else key]

        # A guard is checked as soon as its dims are bound. A graph keeps their defining operators for that purpose, so
        # none is left waiting unless it was saved by a release that did not.
        block: list[Instruction] = []
        waiting = {guard: set(data_dependent_dims([guard.condition])) for guard in guards}

        def check() -> None:
            for guard in [guard for guard, symbols in waiting.items() if symbols <= bound]:
                block.append(program.Check(guard))
                self.used.append(guard.condition)
                del waiting[guard]

        check()
        for stretch in stretches:
            if isinstance(part := stretch[0], Control):
                reads, writes = [home(x).buffer for x in part.inputs], list(map(home, part.outputs))
                block += self._control(part.op, reads, writes, bound)
                bound = bound.union(part.op.defines)
                check()
            else:
                block += self._stretch({group: kernels[group] for group in stretch if isinstance(group, Group)}, home)
        return block, set(results.values())

    def _stretch(self, kernels: Mapping[Group, Kernel], home: Callable[[Tensor | Group], _Place]) -> list[Instruction]:
        needs, first = [], len(self.steps)
        for group, kernel in kernels.items():
            places, code, task = list(map(home, group.inputs + group.outputs)), kernel.code, group.fusion.task
            if group.base is None:
                needs += [(home(y), y.nbytes, group.sources) for y in group.outputs]
            if code.workspace_bytes != 0:
                places.append(home(group))
                needs.append((home(group), code.workspace_bytes, group.sources))
            self.used += self._symbols(*code.symbols)
            step = Step(
                group.name,
                kernel.provider,
                group.sources,
                kernel.index,
                tuple(place.buffer for place in places),
                tuple(self.positions[symbol] for symbol in code.symbols),
                specs_of(group.inputs, "input"),
                specs_of(group.outputs, "output"),
                task.flops,
                kernel.schedule,
                in_place=group.base is not None,
                call=task.call(group.fusion, group.inputs + group.outputs) if isinstance(task, ExternalTask) else None,
            )
            self.steps.append(step)
        self.used += [nbytes for _, nbytes, _ in needs]
        return [*_allocations(needs), *map(program.Launch, range(first, len(self.steps)))]

    def _control(
        self, op: ControlOp, reads: list[int], writes: list[_Place], bound: frozenset[Symbol]
    ) -> list[Instruction]:
        symbols = self._symbols(*op.defines)
        self.used += [size for y in op.outputs for size in y.shape]
        match op:
            case BindOp():
                return [program.Read(symbols, reads[0], op.sources)]
            case DrawOp():
                self._symbols(DRAWS, ENTROPY)
                stream = DRAWS if op.attrs["repeatable"] else DRAWS + ENTROPY
                return [program.Let((*symbols, DRAWS), (stream, DRAWS + 1), op.sources)]
            case IfOp():
                self.used.append(op.attrs["condition"])
                then, otherwise = (
                    self._branch(op, op.attrs[name], reads, writes, bound) for name in ("then", "otherwise")
                )
                return [program.If(op.attrs["condition"], then, otherwise, op.sources)]
            case LoopOp():
                return self._loop(op, reads, writes, bound)
        block = _allocations((place, y.nbytes, op.sources) for place, y in zip(writes, op.outputs, strict=True))
        buffers = (*reads, *(place.buffer for place in writes))
        specs = specs_of(op.inputs, "input"), specs_of(op.outputs, "output")
        return [*block, program.HostCall(op.attrs["function"], buffers, *specs, op.attrs["attributes"], op.sources)]

    def _follow(self, op: ControlOp, shapes: Sequence[Sequence[Dim]], tensors: Sequence[Tensor]) -> dict[Symbol, Dim]:
        """The size in `tensors` of each of the operator's own symbols in `shapes`."""
        own = set(op.attrs["symbols"])
        pairs = [pair for shape, x in zip(shapes, tensors, strict=True) for pair in zip(shape, x.shape, strict=True)]
        self.used += [size for _, size in pairs]
        return {symbol: size for symbol, size in pairs if isinstance(symbol, Symbol) and symbol in own}

    def _branch(
        self, op: ControlOp, graph: FlowGraph, reads: list[int], writes: list[_Place], bound: frozenset[Symbol]
    ) -> Block:
        block, _ = self.scope(graph, reads, writes, graph.guards, bound)
        return *block, _let(self._follow(op, op.attrs["shapes"], graph.outputs), op)

    def _loop(
        self, op: ControlOp, reads: list[int], writes: list[_Place], bound: frozenset[Symbol]
    ) -> list[Instruction]:
        body, carried, index, shapes = (op.attrs[name] for name in ("body", "carried", "index", "shapes"))
        state, stacks, (going,) = writes[:carried], writes[carried:], self._symbols(new_size())
        rows = self._follow(op, [shape[1:] for shape in shapes[carried:]], body.outputs[carried : len(shapes)])
        first = self._follow(op, shapes[:carried], op.inputs[:carried])
        block: list[Instruction] = [_let(first | dict.fromkeys(rows, 0) | {index: 0, going: 1}, op)]
        copies = [evolve(copy_of(x), sources=op.sources) for x in op.inputs[:carried]]
        homes: dict[object, _Place] = {x: _Place(buffer, True) for x, buffer in zip(op.inputs, reads, strict=True)}
        homes |= {copy.outputs[0]: place for copy, place in zip(copies, state, strict=True)}
        block += self._stretch({copy: self._kernel_for(copy.fusion) for copy in copies}, homes.__getitem__)

        places = [self._slot() for _ in body.outputs]
        places[carried : len(shapes)] = [
            _Place(place.buffer, stack=stack.buffer, index=index)
            for place, stack in zip(places[carried:], stacks, strict=False)
        ]
        inputs = [place.buffer for place in state] + reads[carried:]
        trip, placed = self.scope(body, inputs, places, body.guards, bound | {index, *first}, carried=carried)
        if op.attrs["stops"]:
            trip.append(program.Read((going,), places[-1].buffer, op.sources))
        for symbol, size in rows.items():
            same = logical_or(as_expr(index) <= 0, symbol == size)
            trip.append(program.Check(Guard(same, "the rows that a loop stacks must all have one shape", op.sources)))
        trip += [program.Swap(state[i].buffer, places[i].buffer) for i in range(carried) if i in placed]
        trip.append(_let(self._follow(op, shapes[:carried], body.outputs[:carried]) | rows | {index: index + 1}, op))
        self.used.append(op.attrs["count"])
        return [*block, program.While(logical_and(index < op.attrs["count"], going > 0), tuple(trip), op.sources)]


def _let(values: Mapping[Symbol, Dim], op: ControlOp) -> program.Let:
    return program.Let(tuple(values), tuple(values.values()), op.sources)


def lower(
    graph: FlowGraph, parts: Parts, kernel_for: KernelFor, donated: Mapping[int, int]
) -> tuple[Plan, list[Tensor]]:
    """The plan that runs the graph, and the constants that it takes as weights. `parts` has every subgraph's too."""
    lowering, signature = _Lowering(graph, parts, kernel_for), graph.signature()
    first, growing = len(graph.inputs), signature.data_dependent_outputs
    places = [_Place(first + position, fixed=position not in growing) for position in range(len(graph.outputs))]
    guards = [guard for guard in graph.guards if data_dependent_dims([guard.condition])]
    body, _ = lowering.scope(graph, range(first), places, guards, frozenset(), donated)

    assigned = {symbol for op in all_operators(graph) if isinstance(op, ControlOp) for symbol in op.defines}
    signature.require_decided(lowering.used, {THREADS, *assigned})
    code = Program(tuple(lowering.positions)[1 + len(signature.symbols) :], tuple(body))
    plan = Plan(signature, tuple(lowering.slots), tuple(lowering.steps), dict(donated), program=code)
    return plan, list(lowering.weights)
