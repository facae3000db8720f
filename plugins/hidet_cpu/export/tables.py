"""A plan as the C tables that support/export.c reads.

Names from the model are needed for messages. They are written as numbers, so none of their text is in the source.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from hidet_core import Binary, Plan, TensorSpec
from hidet_core.ir import Dim, Failure, as_expr, primitives
from hidet_cpu.export.sizes import Sizes
from hidet_lang.ir import braced

# The features that every supported compiler can test for, as it spells them. The others of a level come with these.
_BUILT_IN = {
    **{name: name for name in ("popcnt", "ssse3", "avx", "avx2", "fma", "bmi2")},
    **{name: name for name in ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")},
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "bmi1": "bmi",
    "avx512_vnni": "avx512vnni",
}
# For each feature, C that is true where the processor has it.
_TESTS = {
    **{name: f'__builtin_cpu_supports("{spelling}")' for name, spelling in _BUILT_IN.items()},
    "avx_vnni": "has_avx_vnni()",
    "asimddp": "getauxval(AT_HWCAP) & HWCAP_ASIMDDP",
}
_NODES_NAMED = 3


def _string(text: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="replace").replace(b"\0", b"?")) + '"'


def _braces(items: Iterable[object]) -> str:
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def _array(kind: str, name: str, rows: Iterable[object]) -> str:
    return f"static const {kind} {name}[] = {{\n" + "".join(f"    {row},\n" for row in rows) + "};"


def _where(sources: Sequence[str], default: str) -> str:
    return ", ".join(map(repr, sources[:_NODES_NAMED])) or default


def _port(spec: TensorSpec, donor: int, sizes: Sizes) -> str:
    shape = _braces(size if isinstance(size, int) else -1 for size in spec.shape)
    fields = _string(spec.name), f"HIDET_{spec.dtype.name.upper()}", spec.dtype.nbytes, len(spec.shape), shape, donor
    return _braces([_braces(fields), _braces(map(sizes.position, spec.shape))])


def _largest(sizes: Sequence[Dim]) -> Dim:
    return reduce(lambda a, b: primitives.max(as_expr(a), as_expr(b)), sizes, as_expr(0))


def _lacking(binary: Binary) -> str:
    tests = [f'if (!({_TESTS[name]})) return "{name}";' for name in binary.requires if name in _TESTS]
    start = ["__builtin_cpu_init();"] if _BUILT_IN.keys() & binary.requires else []
    return "\n".join(braced("static const char *lacking(void)", [*start, *tests, "return NULL;"]))


def _steps(plan: Plan, kernels: Sequence[str]) -> Iterator[str]:
    """A table for run.c for each of the tuner's sets of choices; and `steps_for`, which picks one by the sizes.

    A bucket is the power of two to which each size rounds up. Sizes that were never tuned get the default kernels.
    """
    names = {choices: f"steps{i}" for i, choices in enumerate(dict.fromkeys([plan.defaults, *plan.table.values()]))}
    for choices, name in names.items():
        rows = [
            [f"(intptr_t){kernels[step.kernel]}", len(step.buffers), len(step.sizes), *step.buffers, *step.sizes]
            for step in plan.choose(choices).steps
        ]
        yield _array("int64_t", name, (", ".join(map(str, words)) for words in rows))
    lines = []
    for bucket, choices in plan.table.items():
        tests = [f"sizes[{i}] > {top // 2 if top else -1} && sizes[{i}] <= {top}" for i, top in enumerate(bucket, 1)]
        lines.append(f"if ({' && '.join(tests) or 'true'}) return {names[choices]};")
    yield "\n".join(braced("static const int64_t *steps_for(const int64_t *sizes)", [*lines, "return steps0;"]))


def tables(plan: Plan, binary: Binary, weight_offsets: Sequence[int]) -> str:
    signature, sizes, kernels = plan.signature, Sizes(plan), binary.details["kernels"]
    ports = [_port(spec, -1, sizes) for spec in signature.inputs]
    ports += [_port(spec, plan.donated.get(i, -1), sizes) for i, spec in enumerate(signature.outputs)]
    guards = {
        sizes.position(guard.condition): f"the input sizes do not suit {_where(guard.sources, 'the graph')}: "
        f"{guard.reason}, which needs {guard.condition}"
        for guard in signature.guards
    }
    arrays = [
        _array("port", "ports", ports),
        _array("char *const", "dtype_names", (f'"{spec.dtype.name}"' for spec in signature.inputs)),
        _array("labelled", "symbols", (_braces([sizes.position(s), _string(s.name)]) for s in plan.symbols)),
        _array("labelled", "guards", (_braces([value, _string(text)]) for value, text in guards.items())),
        _array("int", "slots", (sizes.position(_largest(slot)) for slot in plan.slots)),
        _array("size_t", "weight_offsets", weight_offsets),
        _array("char *const", "step_names", (_string(_where(s.sources, f"the kernel {s.name}")) for s in plan.steps)),
        _array("char *const", "failures", (f'[{f.value}] = "{f.name.lower().replace("_", " ")}"' for f in Failure)),
    ]
    counts = {
        "VALUES": sizes.positions,
        "SYMBOLS": plan.symbols,
        "GUARDS": guards,
        "SLOTS": plan.slots,
        "WEIGHTS": weight_offsets,
        "STEPS": plan.steps,
    }
    parts = [
        f'#define ARCH "{binary.arch}"',
        f"enum {_braces(f'{name} = {len(items)}' for name, items in counts.items())};",
        "\n".join(f"void {name}(hidet_context *, void *const *, const int64_t *);" for name in dict.fromkeys(kernels)),
        *arrays,
        *_steps(plan, kernels),
        sizes.function(),
        _lacking(binary),
    ]
    return "\n\n".join(parts) + "\n"
