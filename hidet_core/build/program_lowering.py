"""From a graph with control flow or late sizes to a Plan with a program. Each subgraph is lowered as a graph is.

If      Both branches compute straight into the buffers of the operator's outputs.
Loop    A carried value has two buffers, which swap after each trip; one, if the body updates it in place.
        A row is computed straight into its place in the stack.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from attrs import evolve, frozen

from hidet_core.build.lowering import Group, Kernel, KernelFor, Part, arrange, copy_of, step_of
from hidet_core.build.memory import Lifetime, assign_slots
from hidet_core.graph.control import BindOp, DrawOp, IfOp, LoopOp
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import ControlOp
from hidet_core.graph.scopes import all_graphs, all_operators
from hidet_core.graph.sizes import late_sizes, new_size
from hidet_core.ir.expr import Dim, Symbol, as_expr, logical_and, logical_or
from hidet_core.ir.guards import Guard
from hidet_core.runtime import program
from hidet_core.runtime.plan import THREADS, Plan, Step
from hidet_core.runtime.program import DRAWS, ENTROPY, Block, Instruction, Program
from hidet_core.runtime.program_executor import late_outputs
from hidet_core.runtime.signature import specs_of
from hidet_core.tensor.tensor import Tensor

Parts: TypeAlias = Mapping[FlowGraph, Sequence[Part]]


@frozen
class _Place:
    """Where a tensor goes: memory that is `given`, a row of the `stack` at `index`, or else the buffer's block."""

    buffer: int
    given: bool = False
    stack: int | None = None
    index: Dim = 0

    def prepare(self, nbytes: Dim, sources: tuple[str, ...]) -> list[Instruction]:
        if self.stack is not None:
            return [program.Append(self.buffer, self.stack, self.index, nbytes, sources)]
        return [] if self.given else [program.Allocate(self.buffer, nbytes, sources)]


class _Lowering:
    def __init__(self, graph: FlowGraph, parts: Parts, kernel_for: KernelFor) -> None:
        self._parts, self._kernel_for = parts, kernel_for
        self.steps: list[Step] = []
        self.used: list[Dim] = []
        self.positions = {symbol: i for i, symbol in enumerate((THREADS, *graph.signature().symbols))}

        first = len(graph.inputs) + len(graph.outputs)
        reads = [x for each in all_graphs(graph) for part in parts[each] for x in part.reads]
        reads += [y for each in all_graphs(graph) for y in each.outputs]
        constants = dict.fromkeys(x for x in reads if x.storage is not None)
        self.weights = {weight: first + i for i, weight in enumerate(constants)}
        self._first_slot, self.slots = first + len(self.weights), 0

    def _buffers(self, count: int) -> range:
        self.slots += count
        return range(self._first_slot + self.slots - count, self._first_slot + self.slots)

    def _symbols(self, *symbols: Symbol) -> tuple[Symbol, ...]:
        for symbol in symbols:
            self.positions.setdefault(symbol, len(self.positions))
        return symbols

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
        """A graph's instructions, given the late sizes that are `bound`; and which outputs it puts in their places."""
        work, root, results = arrange(graph, self._parts[graph], donated, carried)
        kernels = {part: self._kernel_for(part.fusion) for part in work if isinstance(part, Group)}
        homes: dict[object, _Place] = {x: _Place(buffer, True) for x, buffer in zip(graph.inputs, inputs, strict=True)}
        homes |= {x: _Place(self.weights[x], True) for part in work for x in map(root, part.reads) if x in self.weights}
        homes |= {y: places[position] for y, position in results.items()}

        lifetimes: dict[object, Lifetime] = {}
        for step, part in enumerate(work):
            for x in map(root, part.inputs + part.outputs):
                if x not in homes:
                    lifetimes[x] = Lifetime(x.nbytes, lifetimes[x].first if x in lifetimes else step, step)
            if isinstance(part, Group) and kernels[part].code.workspace_bytes != 0:
                lifetimes[part] = Lifetime(kernels[part].code.workspace_bytes, step, step)
        assigned, slots = assign_slots(list(lifetimes.values()))
        buffers = self._buffers(len(slots))
        homes |= {key: _Place(buffers[slot]) for key, slot in zip(lifetimes, assigned, strict=True)}

        # A guard is checked as soon as it can be. One on a size that nothing binds belongs to work that is not done.
        block: list[Instruction] = []
        waiting = {guard: set(late_sizes([guard.condition])) for guard in guards}

        def check() -> None:
            for guard in [guard for guard, symbols in waiting.items() if symbols <= bound]:
                block.append(program.Check(guard))
                self.used.append(guard.condition)
                del waiting[guard]

        check()
        for part in work:
            reads, writes = [homes[root(x)].buffer for x in part.inputs], [homes[root(y)] for y in part.outputs]
            if isinstance(part, Group):
                block += self._launch(part, kernels[part], reads, writes, homes.get(part))
            else:
                block += self._control(part.op, reads, writes, bound)
                bound = bound.union(part.op.defines)
                check()
        return block, set(results.values())

    def _launch(
        self, group: Group, kernel: Kernel, reads: list[int], writes: list[_Place], scratch: _Place | None
    ) -> list[Instruction]:
        needs = [*zip(writes, (y.nbytes for y in group.outputs), strict=True)] if group.base is None else []
        if scratch is not None:
            needs.append((scratch, kernel.code.workspace_bytes))
            writes = [*writes, scratch]
        self.used += [*kernel.code.symbols, *(nbytes for _, nbytes in needs)]
        self._symbols(*kernel.code.symbols)
        self.steps.append(step_of(group, kernel, [*reads, *(place.buffer for place in writes)], self.positions))
        block = [instruction for place, nbytes in needs for instruction in place.prepare(nbytes, group.sources)]
        return [*block, program.Launch(len(self.steps) - 1)]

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
        block = [
            each for place, y in zip(writes, op.outputs, strict=True) for each in place.prepare(y.nbytes, op.sources)
        ]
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
        for x, buffer, place in zip(op.inputs, reads, state, strict=False):
            copy = evolve(copy_of(x), sources=op.sources)
            block += self._launch(copy, self._kernel_for(copy.fusion), [buffer], [place], None)

        places = [_Place(buffer) for buffer in self._buffers(len(body.outputs))]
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


def lower_program(
    graph: FlowGraph, parts: Parts, kernel_for: KernelFor, donated: Mapping[int, int]
) -> tuple[Plan, list[Tensor]]:
    """The plan that runs the graph, and the constants that it takes as weights. `parts` has every subgraph's too."""
    lowering, signature = _Lowering(graph, parts, kernel_for), graph.signature()
    late, first = late_outputs(signature), len(graph.inputs)
    places = [_Place(first + position, given=position not in late) for position in range(len(graph.outputs))]
    guards = [guard for guard in graph.guards if late_sizes([guard.condition])]
    body, _ = lowering.scope(graph, range(first), places, guards, frozenset(), donated)

    assigned = {symbol for op in all_operators(graph) if isinstance(op, ControlOp) for symbol in op.defines}
    signature.require_decided(lowering.used, {THREADS, *assigned})
    symbols = tuple(lowering.positions)[1 + len(signature.symbols) :]
    plan = Plan(
        signature, ((0,),) * lowering.slots, tuple(lowering.steps), dict(donated), program=Program(symbols, tuple(body))
    )
    return plan, list(lowering.weights)
