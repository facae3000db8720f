// Floating-point instructions. Sources widen to double, a formula applies, and the result is rounded to its type.
// A double has over twice a float's digits, so rounding twice changes no sum, product, quotient or root.
#include <fenv.h>
#include <float.h>
#include <math.h>

#include "machine.h"

static inline float as_float(u32 bits) { return (union { u32 bits; float x; }){bits}.x; }
static inline double as_double(u64 bits) { return (union { u64 bits; double x; }){bits}.x; }
static inline u32 float_bits(float x) { return (union { float x; u32 bits; }){x}.bits; }
static inline u64 double_bits(double x) { return (union { double x; u64 bits; }){x}.bits; }

static float halves[1 << 16];

__attribute__((constructor)) static void tabulate_halves(void) {
    for (int bits = 0; bits < 1 << 16; bits++) {
        int exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
        halves[bits] = copysignf(exponent < 31 ? size : fraction ? NAN : INFINITY, bits >> 15 ? -1 : 1);
    }
}

// Never inlined, so that the compiler moves no arithmetic across a change of rounding mode.
#define ORDERED __attribute__((noinline))

static void set_rounding(int rounding) {
    fesetround((int[]){FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD, FE_TONEAREST}[rounding]);
}

static void flush_subnormals(double x[32], Type type) {
    double least = type.bits == 64 ? DBL_MIN : type.bits == 16 && type.kind == FLOAT ? 0x1p-14 : FLT_MIN;
    EVERY(l) x[l] = fabs(x[l]) < least ? copysign(0, x[l]) : x[l];
}

ORDERED void decode(double out[32], const u64 in[32], Type type, int shift, int flags) {
    if (type.bits == 64) memcpy(out, in, 32 * sizeof *in);
    else if (type.kind == TF32) EVERY(l) out[l] = as_float(in[l] & 0xffffe000);
    else if (type.bits == 32) EVERY(l) out[l] = as_float(in[l]);
    else if (type.kind == BFLOAT) EVERY(l) out[l] = as_float(in[l] >> shift << 16);
    else EVERY(l) out[l] = halves[in[l] >> shift & 0xffff];
    if (flags & FTZ) flush_subnormals(out, type);
}

// Rounds to a format with this many bits of fraction, whose exponents run from 1 - top to top.
static double narrowed(double x, int fraction, int top, int rounding) {
    if (!isfinite(x)) return x;
    int exponent = (int)(double_bits(x) >> 52 & 2047) - 1023;
    double step = as_double((u64)((exponent < 1 - top ? 1 - top : exponent) - fraction + 1023) << 52);
    double result = (rounding == AWAY ? round(x / step) : rint(x / step)) * step;
    double most = as_double((u64)(top + 1023) << 52 | ones(fraction) << (52 - fraction));
    if (fabs(result) <= most) return result;
    return copysign(rounding == TO_ZERO || rounding == (x > 0 ? DOWN : UP) ? most : INFINITY, x);
}

static u64 half_bits(double x) {
    u32 size = isinf(x) ? 0x7c00 : fabs(x) < 0x1p-14 ? (u32)(fabs(x) * 0x1p24) : float_bits(fabs(x) * 0x1p-112) >> 13;
    return double_bits(x) >> 63 << 15 | size;
}

// Every NaN narrower than a double becomes the canonical one: all ones but the sign.
ORDERED void encode(u64 out[32], double x[32], Type type, int rounding, int flags) {
    if (flags & SAT) EVERY(l) x[l] = x[l] > 1 ? 1 : x[l] > 0 ? x[l] : 0;
    if (flags & RELU) EVERY(l) x[l] = x[l] <= 0 ? 0 : x[l];
    if (flags & FTZ) flush_subnormals(x, type);
    if (type.bits == 64) {
        memcpy(out, x, 32 * sizeof *x);
        return;
    }
    if (type.kind == TF32) EVERY(l) out[l] = float_bits(narrowed(x[l], 10, 127, rounding));
    else if (type.bits == 32) EVERY(l) out[l] = float_bits(x[l]);
    else if (type.kind == BFLOAT) EVERY(l) out[l] = float_bits(narrowed(x[l], 7, 127, rounding)) >> 16;
    else EVERY(l) out[l] = x[l] == x[l] ? half_bits(narrowed(x[l], 10, 15, rounding)) : 0;
    EVERY(l) out[l] = x[l] == x[l] ? out[l] : ones(type.bits - 1);
}

typedef void Formula(double x[3][32], const Instruction *i);

static void apply(Warp *w, Instruction *i, u32 lanes, int arity, Formula *formula) {
    double x[3][32];
    u64 out[2][32];
    if (i->rounding) set_rounding(i->rounding);
    for (int half = 0; half < (i->flags & PAIR ? 2 : 1); half++) {
        for (int n = 0; n < arity; n++) decode(x[n], R(1 + n), i->type, 16 * half, i->flags);
        formula(x, i);
        encode(out[half], x[0], i->type, i->rounding, i->flags);
    }
    if (i->rounding) set_rounding(NEAREST);
    if (i->flags & PAIR) EVERY(l) out[0][l] |= out[1][l] << 16;
    commit(R(0), out[0], lanes);
}

#define REAL(name, arity, formula)                                                         \
    ORDERED static void name##_formula(double x[3][32], const Instruction *i) {            \
        const bool single = i->type.bits == 32, keep_nan = i->flags & KEEP_NAN;            \
        EVERY(l) {                                                                         \
            double a = x[0][l], b = arity > 1 ? x[1][l] : 0, c = arity > 2 ? x[2][l] : 0;  \
            x[0][l] = (formula);                                                           \
        }                                                                                  \
    }                                                                                      \
    OPERATION(float_##name) { apply(w, i, lanes, arity, name##_formula); }

// A NaN loses to a number, unless it is to be kept; -0 is below +0.
static inline double least(double a, double b, bool keep_nan) {
    if (a != a || b != b) return (a != a) == keep_nan ? a : b;
    return a < b || (a == b && signbit(a)) ? a : b;
}

REAL(add, 2, a + b)
REAL(sub, 2, a - b)
REAL(mul, 2, a * b)
REAL(fma, 3, single ? fmaf(a, b, c) : fma(a, b, c))
REAL(div, 2, a / b)
REAL(div_approx, 2, fabs(b) > 0x1p126 ? a * copysign(0, b) : a / b)
REAL(abs, 1, fabs(a))
REAL(neg, 1, -a)
REAL(copysign, 2, copysign(b, a))
REAL(min, 2, least(a, b, keep_nan))
REAL(max, 2, -least(-a, -b, keep_nan))
REAL(rcp, 1, 1 / a)
REAL(sqrt, 1, sqrt(a))
REAL(rsqrt, 1, 1 / sqrt(a))
REAL(sin, 1, sin(a))
REAL(cos, 1, cos(a))
REAL(lg2, 1, log2(a))
REAL(ex2, 1, exp2(a))
REAL(tanh, 1, tanh(a))

// The commonest instruction of all, without the detour.
OPERATION(plain_fma) {
    const u64 *a = R(1), *b = R(2), *c = R(3);
    u64 out[32];
    EVERY(l) {
        float x = fmaf(as_float(a[l]), as_float(b[l]), as_float(c[l]));
        out[l] = x == x ? float_bits(x) : 0x7fffffff;
    }
    commit(R(0), out, lanes);
}

// The mode is the set of outcomes that count as true: less, equal, greater, unordered.
OPERATION(float_setp) {
    double a[32], b[32];
    u64 out[32];
    decode(a, R(1), i->type, 16 * i->count, i->flags);
    decode(b, R(2), i->type, 16 * i->count, i->flags);
    EVERY(l) out[l] = (i->mode & (a[l] < b[l] ? 1 : a[l] == b[l] ? 2 : a[l] > b[l] ? 4 : 8)) != 0;
    commit(R(0), out, lanes);
}

// The mode is a set of classes: zero, subnormal, normal, infinite, NaN.
OPERATION(testp) {
    double a[32], least = i->type.bits == 64 ? DBL_MIN : FLT_MIN;
    decode(a, R(1), i->type, 0, 0);
    EACH(l, lanes) R(0)[l] = i->mode >> (isnan(a[l]) ? 4 : isinf(a[l]) ? 3 : fabs(a[l]) >= least ? 2 : a[l] != 0) & 1;
}

ORDERED static void from_integers(double out[32], const u64 in[32], Type from, Type to) {
    EVERY(l) {
        u64 x = extend(in[l], from), size = from.kind == SIGNED && (i64)x < 0 ? -x : x;
        // What a double cannot hold becomes one sticky bit, so that the later rounding is the only one.
        if (to.bits < 64 && size >> 53 && x & 2047) x = (x & ~2047ull) | 2048;
        out[l] = from.kind == SIGNED ? (double)(i64)x : x ? (double)x : 0;
    }
}

ORDERED static void to_whole_numbers(double x[32]) { EVERY(l) x[l] = rint(x[l]); }

static u64 to_integer(double x, Type from, Type to) {
    int digits = to.bits - (to.kind == SIGNED);
    if (x != x) return from.bits == 64 || to.bits == 64 ? extend(1ull << (to.bits - 1), to) : 0;
    if (x >= as_double((u64)(digits + 1023) << 52)) return ones(digits);
    if (x <= -(double)sign_bit(to)) return -sign_bit(to);
    return x < 0 ? (u64)(i64)x : (u64)x;
}

// Any conversion with a float on either side; mode 1 rounds to a whole number. Only float32 is ever flushed.
OPERATION(float_cvt) {
    Type from = i->source, to = i->type;
    double x[32];
    u64 out[32];
    if (i->rounding) set_rounding(i->rounding);
    if (from.kind < FLOAT) from_integers(x, R(1), from, to);
    else decode(x, R(1), from, 0, from.bits == 32 ? i->flags : 0);
    if (i->mode) to_whole_numbers(x);
    if (to.kind < FLOAT) EVERY(l) out[l] = to_integer(x[l], from, to);
    else encode(out, x, to, i->rounding, to.bits == 32 ? i->flags : i->flags & ~FTZ);
    if (i->rounding) set_rounding(NEAREST);
    commit(R(0), out, lanes);
}
