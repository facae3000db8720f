"""A built graph as a module, and each of its steps as a task. They are other plans over the graph's one library."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from attrs import evolve

from hidet_core import THREADS, Device, TensorSpec, UnsupportedError
from hidet_core.ir import Dim, Symbol, as_dim, as_expr, substitute, symbols_in
from hidet_core.runtime import Alternative, Plan, Signature, Step, Variant, program
from hidet_lang.runtime.arguments import Parameter, size_input
from hidet_lang.runtime.function import CompiledFunction
from hidet_lang.runtime.module import CompiledModule
from hidet_lang.runtime.task import RUN, CompiledTask

Launch = TypeVar("Launch", Step, Alternative)


def open_sizes(inputs: Sequence[TensorSpec], needed: Iterable[Dim]) -> list[Symbol]:
    """The symbols that a caller must give besides `inputs`, for their shapes and all of `needed` to be decided."""
    wanted = symbols_in([*(size for spec in inputs for size in spec.shape), *needed])
    given: list[Symbol] = []
    for symbol in wanted:
        if symbol not in {THREADS, *Signature((*inputs, *(size_input(each)[1] for each in given)), ()).symbols}:
            given.append(symbol)
    return given


def _renumbered(launch: Launch, old: Plan, new: Plan, buffer: Callable[[int, int], int]) -> Launch:
    """The same in another plan. `buffer` gives each new number, from the argument's position and the old number."""
    positions, symbols = {symbol: i for i, symbol in enumerate(new.symbols)}, old.symbols
    buffers = tuple(buffer(*pair) for pair in enumerate(launch.buffers))
    return evolve(launch, buffers=buffers, sizes=tuple(positions[symbols[size]] for size in launch.sizes))


def _on_buffers(instruction: program.Instruction, buffer: Callable[[int], int]) -> program.Instruction:
    """The same instruction, with `buffer(old)` for each buffer that it names."""
    match instruction:
        case program.Read() | program.Allocate():
            return evolve(instruction, buffer=buffer(instruction.buffer))
        case program.Append(row, stack):
            return evolve(instruction, buffer=buffer(row), stack=buffer(stack))
        case program.Swap(first, second):
            return program.Swap(buffer(first), buffer(second))
        case program.HostCall():
            return evolve(instruction, buffers=tuple(map(buffer, instruction.buffers)))
    return instruction


def _parameters(plan: Plan, sizes: int) -> list[Parameter]:
    """Those for the plan's inputs, of which the last few are `sizes`."""
    inputs, donated = plan.signature.inputs, set(plan.donated.values())
    return [
        Parameter(spec.name, "tensor", spec.dtype, i in donated)
        if i < len(inputs) - sizes
        else size_input(Symbol(spec.name))[0]
        for i, spec in enumerate(inputs)
    ]


def _launch(name: str, variant: Variant, sizes: int, device: Device, threads: int) -> CompiledFunction:
    """The function that also takes the outputs that overwrite no input. It runs the default kernels."""
    plan, signature = variant.plan.choose(variant.plan.defaults), variant.plan.signature
    first, count = len(signature.inputs), len(signature.outputs)
    own = [position for position in range(count) if position not in plan.donated]
    outputs = [signature.outputs[position] for position in own]
    moved = {first + old: first + new for new, old in enumerate(own)} | {first + y: x for y, x in plan.donated.items()}

    def buffer(_: int, old: int) -> int:
        return old if old < first else moved.get(old, old - len(plan.donated))

    new = evolve(plan, signature=Signature((*signature.inputs, *outputs), (), signature.guards), donated={})
    steps = tuple(_renumbered(step, plan, new, buffer) for step in plan.steps)
    new = evolve(new, steps=steps, program=plan.program.transform(lambda each: [_on_buffers(each, partial(buffer, 0))]))
    parameters = _parameters(plan, sizes) + [Parameter(spec.name, "tensor", spec.dtype, True) for spec in outputs]
    return CompiledFunction(name, parameters, evolve(variant, plan=new), device, threads)


def _shared(variant: Variant) -> Variant:
    return evolve(variant, code=variant.code if variant.lacking else variant.library(), preparation=None, learned={})


def graph_module(variant: Variant, device: Device, threads: int) -> CompiledModule:
    if unknown := variant.plan.signature.data_dependent_outputs:
        name = variant.plan.signature.outputs[unknown[0]].name
        raise UnsupportedError(f"graph_module writes into given outputs, but the data decides the shape of {name!r}")
    return CompiledModule._of({"launch": _launch("launch", _shared(variant), 0, device, threads)})


def each_alternative(variant: Variant) -> list[Variant]:
    """For a plan of one step: one that runs the step as it is, and one for each alternative kernel."""
    [step] = variant.plan.steps
    return [evolve(variant, plan=variant.plan.choose((choice,))) for choice in range(len(step.alternatives) + 1)]


def each_step(variant: Variant) -> list[Variant]:
    """For a plan whose steps all read its inputs and write the same kind of outputs: one for each step alone."""
    plan, signature = variant.plan, variant.plan.signature
    first, total = len(signature.inputs), len(signature.outputs)
    count = total // len(plan.steps)

    def buffer(_: int, old: int) -> int:
        return old if old < first else first + (old - first) % count if old < first + total else old - total + count

    new = evolve(plan, signature=Signature(signature.inputs, signature.outputs[:count], signature.guards))
    return [evolve(variant, plan=new.of_steps([_renumbered(step, plan, new, buffer)])) for step in plan.steps]


def task_functions(
    variant: Variant, candidates: Sequence[Variant], sizes: int, device: Device, threads: int
) -> Mapping[str, CompiledFunction]:
    """Those of a `CompiledTask`. The last few inputs of each plan are `sizes`."""
    launches = [_launch(f"launch_{i}", _shared(each), sizes, device, threads) for i, each in enumerate(candidates)]
    run = CompiledFunction(RUN, _parameters(variant.plan, sizes), _shared(variant), device, threads)
    return {function.name: function for function in (run, *launches)}


def _alone(variant: Variant, position: int, blocks: dict[int, list[Dim]]) -> tuple[Variant, int]:
    """With a plan of that one step; and how many of its inputs are sizes. One in place takes its output too."""
    plan, symbols = variant.plan, variant.plan.symbols
    step = plan.steps[position]
    launches: list[Step | Alternative] = [step, *step.alternatives]
    needed = [*(size for spec in step.outputs for size in spec.shape), *(symbols[i] for x in launches for i in x.sizes)]
    inputs = step.inputs + (step.outputs if step.in_place else ())
    sizes = [size_input(symbol)[1] for symbol in open_sizes(inputs, needed)]
    known = {THREADS, *Signature((*inputs, *sizes), ()).symbols}
    guards = tuple(guard for guard in plan.signature.guards if known.issuperset(symbols_in([guard.condition])))

    # Any tensor in a slot may be this step's scratch memory. Its code cannot depend on a size that it is not given.
    first_slot = len(plan.signature.inputs) + len(plan.signature.outputs) + len(variant.weight_specs)
    scratch = [slot for x in launches for slot in x.buffers[len(step.inputs) + len(step.outputs) :]]
    unknown = dict.fromkeys(set(symbols) - known, 1)
    asked = dict(enumerate(map(list, plan.slots), first_slot)) | blocks
    nbytes = [as_dim(substitute(as_expr(size), unknown)) for slot in scratch for size in asked[slot]]
    donated = {0: len(step.inputs)} if step.in_place else {}
    new = Plan(Signature((*inputs, *sizes), step.outputs, guards), (tuple(nbytes),) if nbytes else (), (), donated)

    def buffer(argument: int, _: int) -> int:
        return argument if argument < len(step.inputs) else argument + len(donated) + len(sizes)

    alternatives = tuple(_renumbered(each, plan, new, buffer) for each in step.alternatives)
    # The tuner's buckets say nothing of a data-dependent dim.
    places = [plan.symbols.index(symbol) - 1 for symbol in new.signature.symbols]
    rows = plan.table.items() if all(i < len(plan.signature.symbols) for i in places) else ()
    table = {tuple(bucket[i] for i in places): (choices[position],) for bucket, choices in rows}
    # Its weights are inputs now, which may be others at each call.
    call = step.call and evolve(step.call, inputs=tuple(evolve(x, constant=False) for x in step.call.inputs))
    alone = evolve(_renumbered(step, plan, new, buffer), alternatives=alternatives, call=call)
    new = evolve(new.of_steps([alone]), table=table)
    return evolve(variant, plan=new, weight_specs=(), weights=()), len(sizes)


def compiled_tasks(variant: Variant, device: Device, threads: int) -> list[CompiledTask]:
    blocks = variant.plan.program.blocks
    steps = [_alone(_shared(variant), position, blocks) for position in range(len(variant.plan.steps))]
    return [CompiledTask._of(task_functions(x, each_alternative(x), sizes, device, threads)) for x, sizes in steps]
