"""A plan as the C tables that support/export.c reads.

Names from the model are needed for messages. They are written as numbers, so none of their text is in the source.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from hidet_core import THREADS, Binary, TensorSpec
from hidet_core.ir import Dim, Failure, as_expr, primitives
from hidet_core.runtime import Plan, program
from hidet_cpu.assembler import Assembly
from hidet_cpu.export.sizes import EntrySizes, Statements
from hidet_cpu.features import c_test
from hidet_lang.ir import braced

_NODES_NAMED = 3


def _string(text: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="replace").replace(b"\0", b"?")) + '"'


def _braces(items: Iterable[object]) -> str:
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def _array(kind: str, name: str, rows: Iterable[object]) -> str:
    return f"static const {kind} {name}[] = {{\n" + "".join(f"    {row},\n" for row in rows) + "};"


def _where(sources: Sequence[str], default: str) -> str:
    return ", ".join(map(repr, sources[:_NODES_NAMED])) or default


def _port(spec: TensorSpec, donor: int, is_data_dependent: bool, sizes: Iterable[int]) -> str:
    shape = _braces(size if isinstance(size, int) else -1 for size in spec.shape)
    fields = _string(spec.name), f"HIDET_{spec.dtype.name.upper()}", spec.dtype.nbytes, len(spec.shape), shape, donor
    return _braces([_braces(fields), int(is_data_dependent), _braces(sizes)])


def _largest(sizes: Sequence[Dim]) -> Dim:
    return reduce(lambda a, b: primitives.max(as_expr(a), as_expr(b)), sizes, as_expr(0))


def _lacking(binary: Binary) -> str:
    tests = [f'if (!{c_test(name)}) return "{name}";' for name in binary.requires[2:]]
    return "\n".join(braced("static const char *lacking(void)", [*tests, "return NULL;"]))


def _programs(plan: Plan, assembly: Assembly, kernels: Sequence[str]) -> Iterator[str]:
    """A table for program.c for each of the tuner's sets of choices; and `program_for`, which picks one by the sizes.

    A bucket is the power of two to which each size rounds up. Sizes that were never tuned get the default kernels.
    """
    names = {choices: f"program{i}" for i, choices in enumerate(dict.fromkeys([plan.defaults, *plan.table.values()]))}
    for choices, name in names.items():
        yield _array("int64_t", name, assembly.table(choices, lambda _, step: f"(intptr_t){kernels[step.kernel]}"))
    lines = []
    for bucket, choices in plan.table.items():
        tests = [f"sizes[{i}] > {top // 2 if top else -1} && sizes[{i}] <= {top}" for i, top in enumerate(bucket, 1)]
        lines.append(f"if ({' && '.join(tests) or 'true'}) return {names[choices]};")
    yield "\n".join(braced("static const int64_t *program_for(const int64_t *sizes)", [*lines, "return program0;"]))


def _deferred(plan: Plan, assembly: Assembly) -> str:
    lines, registers = ["bool wrapped = false;"], [f"r[{i}]" for i in range(len(plan.symbols))]
    for position, (register, size) in assembly.deferred.items():
        statements = Statements(dict(zip(plan.symbols, registers, strict=True)))
        result = statements.name(size)
        lines += braced(f"if (position == {position})", [*statements.lines, f"r[{register}] = {result};"])
    return "\n".join(braced("static bool deferred(int64_t position, int64_t *r)", [*lines, "return wrapped;"]))


def _culprit(plan: Plan, instruction: program.Instruction) -> str:
    """What a message names, if the instruction fails."""
    match instruction:
        case program.Launch(step):
            return _where(plan.steps[step].sources, f"the kernel {plan.steps[step].name}")
        case program.Check(guard):
            return f"{_where(guard.sources, 'the graph')}: {guard.reason}"
        case program.Read():
            return f"{_where(instruction.sources, 'the graph')}: a size cannot be negative"
    return _where(getattr(instruction, "sources", ()), "the graph")


def tables(plan: Plan, binary: Binary, weight_offsets: Sequence[int]) -> str:
    signature, sizes, kernels = plan.signature, EntrySizes(plan.signature), binary.details["kernels"]
    data_dependent, blocks = signature.data_dependent_outputs, plan.program.blocks
    assembly = Assembly(plan, [size for i in data_dependent for size in signature.outputs[i].shape])
    results = iter(assembly.results)
    ports = [_port(spec, -1, False, map(sizes.position, spec.shape)) for spec in signature.inputs]
    for i, spec in enumerate(signature.outputs):
        found = [next(results) if i in data_dependent else sizes.position(size) for size in spec.shape]
        ports.append(_port(spec, plan.donated.get(i, -1), i in data_dependent, found))
    guards = {
        sizes.position(guard.condition): f"the input sizes do not suit {_where(guard.sources, 'the graph')}: "
        f"{guard.reason}, which needs {guard.condition}"
        for guard in signature.guards
    }
    symbols, first_slot = (THREADS, *signature.symbols), len(ports) + len(weight_offsets)
    slots = {i: sizes.position(_largest(slot)) for i, slot in enumerate(plan.slots, first_slot) if i not in blocks}
    arrays = [
        _array("port", "ports", ports),
        _array("char *const", "dtype_names", (f'"{spec.dtype.name}"' for spec in signature.inputs)),
        _array("labelled", "symbols", (_braces([sizes.position(s), _string(s.name)]) for s in symbols)),
        _array("labelled", "guards", (_braces([value, _string(text)]) for value, text in guards.items())),
        _array("slot", "slots", map(_braces, slots.items())),
        _array("size_t", "weight_offsets", weight_offsets),
        _array("int64_t", "initial_registers", (f"(int64_t){word % 2**64}u" for word in assembly.registers)),
        _array("labelled", "origins", (_braces([at, _string(_culprit(plan, x))]) for at, x in assembly.origins)),
        _array("char *const", "failures", (f'[{f.value}] = "{f.name.lower().replace("_", " ")}"' for f in Failure)),
    ]
    registers = {symbol: i for i, symbol in enumerate(plan.symbols)}
    constants = {
        "VALUES": len(sizes.positions),
        "SYMBOLS": len(symbols),
        "GUARDS": len(guards),
        "SLOTS": len(slots),
        "BLOCKS": len(blocks),
        "WEIGHTS": len(weight_offsets),
        "BUFFERS": first_slot + len(plan.slots),
        "REGISTERS": len(assembly.registers),
        "ORIGINS": len(assembly.origins),
        "DRAWS_REGISTER": registers.get(program.DRAWS, 0),
        "ENTROPY_REGISTER": registers.get(program.ENTROPY, 0),
    }
    parts = [
        f'#define ARCH "{binary.arch}"',
        f"enum {_braces(f'{name} = {value}' for name, value in constants.items())};",
        "\n".join(f"void {name}(hidet_context *, void *const *, const int64_t *);" for name in dict.fromkeys(kernels)),
        *arrays,
        *_programs(plan, assembly, kernels),
        sizes.function(),
        _deferred(plan, assembly),
        _lacking(binary),
    ]
    return "\n\n".join(parts) + "\n"
