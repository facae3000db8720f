"""Ordinary CUDA C, as NVRTC compiles it, against NumPy and Python's integers."""

import math
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from tests.cuda_rig import bare, gpu

C_TYPES = {
    np.int8: "signed char", np.uint8: "unsigned char", np.int16: "short", np.uint16: "unsigned short",
    np.int32: "int", np.uint32: "unsigned", np.int64: "long long", np.uint64: "unsigned long long",
    np.float16: "__half", bfloat16: "__nv_bfloat16", np.float32: "float", np.float64: "double",
}  # fmt: skip
INTEGERS = list(C_TYPES)[:8]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def evaluate(formulas, *inputs, dtype=None, prelude=""):
    """The values of C expressions in a, b and c, by expression. One kernel computes them all."""
    dtype, count = dtype or inputs[0].dtype.type, len(inputs[0])
    used = {dtype, *(each.dtype.type for each in inputs)}
    includes = "#include <cuda_fp16.h>\n" * (np.float16 in used) + "#include <cuda_bf16.h>\n" * (bfloat16 in used)
    named = [(C_TYPES[each.dtype.type], name) for each, name in zip(inputs, "abc", strict=False)]
    source = f"""{includes} {prelude}
    KERNEL k({"".join(f"{type_} *{name}s, " for type_, name in named)} {C_TYPES[dtype]} *out) {{
        int i = blockIdx.x * 96 + threadIdx.x;
        if (i >= {count}) return;
        {"".join(f"{type_} {name} = {name}s[i];" for type_, name in named)}
        {"".join(f"out[{n * count} + i] = {formula};" for n, formula in enumerate(formulas))}
    }}"""
    out = np.zeros((len(formulas), count), dtype)
    return dict(
        zip(formulas, bare.run(bare.load(source), "k", *inputs, out, grid=count // 96 + 1, block=96)[-1], strict=True)
    )


def integers(dtype, count=500):
    """Values of every magnitude, the extremes among them."""
    info = np.iinfo(dtype)
    values = np.random.randint(info.min, info.max, count, dtype) >> np.random.randint(0, info.bits, count, dtype)
    values[:25] = np.repeat(np.array([info.min, info.max, 0, 1, info.max - 1], dtype), 5)
    return np.random.permutation(values)


def floats(dtype, count=600):
    """Random bits, ordinary values and special ones."""
    info, size = finfo(dtype), np.dtype(dtype).itemsize
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal, 0.5, 1.5, -2.5, 1], dtype)
    bits = np.frombuffer(np.random.bytes(count // 3 * size), dtype)
    parts = [bits, (np.random.randn(count // 3) * 4).astype(dtype), np.resize(special, count // 3)]
    return np.random.permutation(np.concatenate(parts))


def assert_same(got, expected, formula):
    """Equal, down to the sign of a zero."""
    got, expected = (np.asarray(each).astype(got.dtype).astype(float) for each in (got, expected))
    np.testing.assert_array_equal(got, expected, formula)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]), formula)


def check_integers(table, *inputs, **options):
    for formula, got in evaluate(table, *inputs, **options).items():
        expected = [table[formula](*row) % 256**got.itemsize for row in zip(*(x.tolist() for x in inputs), strict=True)]
        assert got.view(f"u{got.itemsize}").tolist() == expected, formula


def truncated(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(dtype):
    a, b, bits = integers(dtype), integers(dtype), np.iinfo(dtype).bits
    b[(b == 0) | (b == -1)] = 3
    table = {
        "a + b": lambda a, b: a + b,
        "a * b - a": lambda a, b: a * b - a,
        "a / b": truncated,
        "a % b": lambda a, b: a - b * truncated(a, b),
        "a / 7 + a % 10": lambda a, b: truncated(a, 7) + a - 10 * truncated(a, 10),
        "(a & b) ^ (~a | 5)": lambda a, b: (a & b) ^ (~a | 5),
        f"a << (b & {bits - 1})": lambda a, b: a << b % bits,
        f"a >> (b & {bits - 1})": lambda a, b: a >> b % bits,
        "a >> 3 & 15": lambda a, b: a >> 3 & 15,
        "a < b ? a : b": min,
        "a >= b ? a : b": max,
        "a < 0 ? -a : a": lambda a, b: abs(a),
        "(a <= b) + 2 * (a != 1 && b > 1)": lambda a, b: (a <= b) + 2 * (a != 1 and b > 1),
    }
    check_integers(table, a, b)


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def test_intrinsics_of_32_bits():
    def pick(a, b, c):
        return sum(((b << 32 | a) >> 8 * (c >> 4 * n & 7) & 255) << 8 * n for n in range(4))

    table = {
        "__popc(a)": lambda a, b, c: a.bit_count(),
        "__clz(a)": lambda a, b, c: 32 - a.bit_length(),
        "__ffs(a)": lambda a, b, c: (a & -a).bit_length(),
        "__brev(a)": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
        "__umulhi(a, b)": lambda a, b, c: a * b >> 32,
        "__mulhi(a, b)": lambda a, b, c: signed(a) * signed(b) >> 32,
        'ASM("mul24.lo.s32 %0, %1, %2;")': lambda a, b, c: signed(a, 24) * signed(b, 24),
        "__usad(a, b, c)": lambda a, b, c: abs(a - b) + c,
        "__byte_perm(a, b, c & 0x7777)": pick,
        "__funnelshift_l(a, b, c)": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
        "__funnelshift_rc(a, b, c)": lambda a, b, c: (b << 32 | a) >> min(c, 32),
        "__dp4a((int)a, (int)b, (int)c)": lambda a, b, c: (
            c + sum(signed(a >> n, 8) * signed(b >> n, 8) for n in (0, 8, 16, 24))
        ),
        'ASM("bfe.s32 %0, %1, 5, 9;")': lambda a, b, c: signed(a >> 5, 9),
        'ASM("bfi.b32 %0, %1, %2, 28, 8;")': lambda a, b, c: b % 2**28 | a << 28,
        'ASM("lop3.b32 %0, %1, %2, %3, 0xca;")': lambda a, b, c: a & b | ~a & c,
        'ASM("shr.s32 %0, %1, %2;")': lambda a, b, c: signed(a) >> min(b, 32),
        'ASM("mad.hi.u32 %0, %1, %2, %3;")': lambda a, b, c: (a * b >> 32) + c,
        'ASM("rem.s32 %0, %1, -7;")': lambda a, b, c: signed(a) + 7 * truncated(signed(a), -7),
        'ASM("rem.u32 %0, %1, -7;")': lambda a, b, c: a % (2**32 - 7),
        'ASM("cnot.b32 %0, %1;")': lambda a, b, c: a == 0,
        'ASM("{ .reg .pred p; testp.subnormal.f32 p, %1; selp.u32 %0, 1, 0, p; }")': lambda a, b, c: (
            0 < a % 2**31 < 2**23
        ),
        'ASM("{ .reg .pred p, q; setp.eq.u32 q, %3, 0; setp.lt.or.s32 p|q, %1, %2, !q; selp.u32 %0, 1, 0, q; }")': (
            lambda a, b, c: signed(a) >= signed(b) or c != 0
        ),
        'ASM("cvt.sat.s8.s32 %0, %1;")': lambda a, b, c: max(-128, min(signed(a), 127)),
    }
    prelude = """
    #define ASM(text) [=] { unsigned d; asm(text : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d; }()
    """
    check_integers(table, *(integers(np.uint32) for _ in range(3)), prelude=prelude)


def test_intrinsics_of_64_bits():
    table = {
        "__umul64hi(a, b)": lambda a, b: a * b >> 64,
        "__mul64hi(a, b)": lambda a, b: signed(a, 64) * signed(b, 64) >> 64,
        "__clzll(a) + 100 * __popcll(b)": lambda a, b: 64 - a.bit_length() + 100 * b.bit_count(),
        "(long long)(int)a * (int)b + (short)a": lambda a, b: signed(a) * signed(b) + signed(a, 16),
    }
    check_integers(table, integers(np.uint64), integers(np.uint64))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_operators_are_exact(dtype):
    a, b = floats(dtype), floats(dtype)
    table = {
        "a + b": a + b, "a - b": a - b, "a * b": a * b, "a / b": a / b, "1 / a": 1 / a, "-a": -a,
        "sqrt(a)": np.sqrt(a), "fabs(a)": abs(a), "fmod(a, b)": np.fmod(a, b),
        "floor(a)": np.floor(a), "ceil(a)": np.ceil(a), "trunc(a)": np.trunc(a), "rint(a)": np.rint(a),
        "copysign(a, b == b ? b : 1)": np.copysign(a, np.where(b == b, b, 1)),
        "fabs(fmin(a, b))": abs(np.where((a < b) | (b != b), a, b)),
        "fabs(fmax(a, b))": abs(np.where((a > b) | (b != b), a, b)),
        "a < b": a < b, "!(a >= b)": ~(a >= b), "a != b": a != b, "a == b": a == b,
        "isnan(a) + 2 * isinf(a) + 4 * isfinite(a)": np.isnan(a) + 2 * np.isinf(a) + 4 * np.isfinite(a),
    }  # fmt: skip
    for formula, got in evaluate(table, a, b).items():
        assert_same(got, table[formula], formula)


def rounded(exact, dtype, mode):
    """A rational number, rounded by searching the neighbours of the nearest double."""
    near = dtype(float(exact))
    around = [np.nextafter(near, dtype(-np.inf)), near, np.nextafter(near, dtype(np.inf))]
    below, above = max(x for x in around if float(x) <= exact), min(x for x in around if float(x) >= exact)
    if mode == "rn":
        return min(below, above, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(f"u{x.itemsize}") % 2))
    return below if mode == "rd" or (mode == "rz" and exact > 0) else above


MODES = ["rn", "rz", "rd", "ru"]


@pytest.mark.parametrize(("dtype", "prefix", "fma"), [(np.float32, "f", "fmaf"), (np.float64, "d", "fma")])
def test_directed_rounding(dtype, prefix, fma):
    inputs = np.random.randn(3, 64).astype(dtype)
    exact = {
        f"__{prefix}add_{{}}(a, b)": lambda a, b, c: a + b,
        f"__{prefix}mul_{{}}(a, b)": lambda a, b, c: a * b,
        f"__{prefix}div_{{}}(a, b)": lambda a, b, c: a / b,
        f"__{fma}_{{}}(a, b, c)": lambda a, b, c: a * b + c,
    }
    got = evaluate([formula.format(mode) for formula in exact for mode in MODES], *inputs)
    for formula, function in exact.items():
        values = [function(*map(Fraction, row)) for row in inputs.T.tolist()]
        for mode in MODES:
            assert_same(got[formula.format(mode)], [rounded(x, dtype, mode) for x in values], formula.format(mode))


@pytest.mark.parametrize(
    ("name", "source", "dtype"),
    [
        ("float2half", np.float32, np.float16),
        ("float2bfloat16", np.float32, bfloat16),
        ("double2float", np.float64, np.float32),
        ("ll2float", np.int64, np.float32),
        ("ull2double", np.uint64, np.float64),
    ],
)
def test_narrowing_rounds_once_in_each_mode(name, source, dtype):
    if source in INTEGERS:
        a = np.append(integers(source, 100), np.array([2**60 + 2**36 + 1, 2**60 + 2**36], source))
    else:
        info, fractions = finfo(dtype), np.random.randint(1, 4096, 150) / 64  # many of them ties
        scales = np.random.choice([float(info.smallest_subnormal), 1, -1, float(info.max) / 128], 150)
        a = np.append(fractions * scales, np.random.randn(50)).astype(source)
    got = evaluate([f"__{name}_{mode}(a)" for mode in MODES], a, dtype=dtype)
    for mode, values in zip(MODES, got.values(), strict=True):
        expected = np.array([rounded(Fraction(x), dtype, mode) for x in a.tolist()], dtype)
        np.testing.assert_array_equal(values.astype(float), expected.astype(float), mode)


def test_overflow_of_a_half_depends_on_the_mode():
    got = evaluate([f"__float2half_{mode}(a)" for mode in MODES], np.float32([65519, 65520, -1e9]), dtype=np.float16)
    most, inf = 65504, np.inf
    expected = [[most, inf, -inf], [most, most, -most], [most, most, -inf], [inf, inf, -most]]
    np.testing.assert_array_equal(list(got.values()), expected)


def test_tf32_rounds_ties_away_and_max_can_keep_nan():
    prelude = """
    __device__ float tf32(float a) {
        int d;
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(d) : "f"(a));
        return __int_as_float(d);
    }
    __device__ float top(float a) { asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(a)); return a; }
    """
    a = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.nan, -0.0])
    got = evaluate(["tf32(a)", "top(a)", "__saturatef(a)"], a, prelude=prelude)
    assert_same(got["tf32(a)"], [1 + 2**-10, -1 - 2**-10, 1, np.nan, -0.0], "tf32")
    assert_same(got["top(a)"], [a[0], 0, a[2], np.nan, 0], "max.NaN")
    assert_same(got["__saturatef(a)"], [1, 0, 1, 0, 0], "sat")


@pytest.mark.parametrize(("name", "source"), [("float", np.float32), ("double", np.float64)])
@pytest.mark.parametrize(
    ("to", "dtype"), [("int", np.int32), ("uint", np.uint32), ("ll", np.int64), ("ull", np.uint64)]
)
def test_floats_saturate_into_integers(name, source, to, dtype):
    info = np.iinfo(dtype)
    of_nan = 0 if source is np.float32 and info.bits == 32 else 2 ** (info.bits - 1)

    def convert(function):
        return lambda a: of_nan if a != a else max(info.min, min(function(max(-1e30, min(a, 1e30))), info.max))

    functions = round, math.trunc, math.floor, math.ceil
    table = {f"__{name}2{to}_{mode}(a)": convert(function) for mode, function in zip(MODES, functions, strict=True)}
    check_integers(table, floats(source), dtype=dtype)


@pytest.fixture(params=["sm_80", "sm_90"])
def either_architecture(request):
    """From sm_90 on, bfloat16 has instructions where it had sequences."""
    with gpu.configured(arch=request.param):
        yield


@pytest.mark.parametrize(("dtype", "pair"), [(np.float16, "__half2"), (bfloat16, "__nv_bfloat162")])
def test_16_bit_arithmetic(dtype, pair, either_architecture):
    a, b, c = (floats(dtype) for _ in range(3))
    x, y, z = (each.astype(float) for each in (a, b, c))
    table = {
        "__hadd_rn(a, b)": a + b, "__hsub_rn(a, b)": a - b, "__hmul_rn(a, b)": a * b, "-a": -a, "__habs(a)": abs(a),
        "(float)(a < b)": x < y, "(float)(a != b)": x != y, "(float)a": a,
        "__habs(__hmax_nan(a, b))": abs(np.maximum(x, y)), "hfloor(a)": np.floor(x),
        f"__hmul2_rn({pair}(a, b), {pair}(c, a)).x": a * c, f"__hadd2_rn({pair}(a, b), {pair}(c, a)).y": b + a,
        f"__hlt2({pair}(a, b), {pair}(c, c)).y": y < z,
        f"__floats2{pair.strip('_').removeprefix('nv_')}_rn(a, b).y": b,
    }  # fmt: skip
    for formula, got in evaluate(table, a, b, c).items():
        assert_same(got, table[formula], formula)


def test_approximate_instructions_are_within_the_manuals_bounds():
    a = np.linspace(0.5, 2, 50, dtype=np.float32)
    table = {"__sinf(a)": np.sin(a), "__cosf(a)": np.cos(a), "__expf(a)": np.exp(a), "__log2f(a)": np.log2(a)}
    got = evaluate([*table, "__tanhf(a)", "__fdividef(a, a * 0x1p126f)"], a)
    np.testing.assert_allclose([got[formula] for formula in table], list(table.values()), 1e-6, 1e-6)
    np.testing.assert_allclose(got["__tanhf(a)"], np.tanh(a), 2**-11)
    np.testing.assert_array_equal(got["__fdividef(a, a * 0x1p126f)"] == 0, a > 1)


UNARY = {
    "exp": np.exp, "exp2": np.exp2, "exp10": lambda x: 10**x, "expm1": np.expm1, "cbrt": np.cbrt,
    "log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p, "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh, "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc),
}  # fmt: skip
BINARY = {"pow": np.power, "atan2": np.arctan2, "hypot": np.hypot}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_maths_library(dtype):
    """NVIDIA's routines lean on the last bit of fma, conversions and carries: a slip in any is far outside 8 ulps."""
    a, b = floats(dtype) / 2, floats(dtype) / 2  # one ulp of error in the largest number would be infinity
    x, y = (np.where(each == each, each, np.nan).astype(float) for each in (a, b))
    table = {f"{name}(a)": f(x) for name, f in UNARY.items()} | {f"{name}(a, b)": f(x, y) for name, f in BINARY.items()}
    info = finfo(dtype)
    for formula, got in evaluate(table, x.astype(dtype), y.astype(dtype)).items():
        expected = table[formula].astype(dtype)
        np.testing.assert_allclose(got, expected, 8 * info.eps, 8 * info.smallest_subnormal, err_msg=formula)
