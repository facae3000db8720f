// Integer and bit instructions. Each is a formula in the sources a, b, c and d, extended to 64 bits.
#include "machine.h"

#define INTEGER(name, formula)                                                    \
    OPERATION(name) {                                                             \
        const Type type = i->type;                                                \
        const u64 *A = R(1), *B = R(2), *C = R(3), *D = R(4), bits = type.bits;   \
        u64 out[32];                                                              \
        EVERY(l) {                                                                \
            u64 a = extend(A[l], type), b = extend(B[l], type), c = C[l], d = D[l]; \
            out[l] = (formula);                                                   \
        }                                                                         \
        commit(R(0), out, lanes);                                                 \
    }

#define SIGNED_TYPE (type.kind == SIGNED)
#define SHIFT ((u32)B[l])  // always 32 bits wide, and clamped to the type's width

static inline bool less(u64 a, u64 b, Type type) {
    u64 bias = (u64)!SIGNED_TYPE << 63;
    return (i64)(a ^ bias) < (i64)(b ^ bias);
}

static inline u64 high_product(u64 a, u64 b, Type type) {
    if (type.bits < 64) return a * b >> type.bits;
    return SIGNED_TYPE ? (u64)((__int128)(i64)a * (i64)b >> 64) : (u64)((unsigned __int128)a * b >> 64);
}

// Division by zero does not trap, and its result is unspecified.
static inline u64 quotient(u64 a, u64 b, Type type) {
    if (!b) return ~0ull;
    return !SIGNED_TYPE ? a / b : b == ~0ull ? -a : (u64)((i64)a / (i64)b);
}

static u64 reversed(u64 a, int bits) {
    u64 result = 0;
    for (int n = 0; n < bits; n++) result |= (a >> n & 1) << (bits - 1 - n);
    return result;
}

static u64 top_bit(u64 a, Type type, bool as_shift) {
    if (SIGNED_TYPE && (i64)a < 0) a = ~a;
    int at = a ? 63 - __builtin_clzll(a) : -1;
    return as_shift && a ? type.bits - 1 - at : at;
}

static u64 extracted(u64 a, u8 start, u8 length, Type type) {
    if (!length) return 0;
    u64 shifted = SIGNED_TYPE ? (u64)((i64)a >> (start < 63 ? start : 63)) : start < 64 ? a >> start : 0;
    return extend(shifted, (Type){type.kind, length < 64 ? length : 64});
}

static u64 inserted(u64 field, u64 base, u8 start, u8 length) {
    return start < 64 ? (base & ~(ones(length) << start)) | (field & ones(length)) << start : base;
}

static u64 permuted(u64 bytes, u64 selectors) {
    u64 result = 0;
    for (int n = 0; n < 4; n++, selectors >>= 4) {
        int8_t byte = bytes >> 8 * (selectors & 7);
        result |= (u64)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * n;
    }
    return result;
}

static u64 looked_up(u64 a, u64 b, u64 c, u8 table) {
    u64 result = 0;
    for (int n = 0; n < 8; n++)
        if (table >> n & 1) result |= (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
    return result;
}

static u64 byte_dot(u64 a, u64 b, Type of_a, Type of_b) {
    u64 sum = 0;
    for (int n = 0; n < 32; n += 8) sum += extend(a >> n, (Type){of_a.kind, 8}) * extend(b >> n, (Type){of_b.kind, 8});
    return sum;
}

static u64 saturated(u64 a, Type from, Type to) {
    u64 most = ones(to.bits - (to.kind == SIGNED));
    i64 least = -sign_bit(to);
    if (from.kind == SIGNED && (i64)a < 0) return (i64)a < least ? (u64)least : a;
    return a > most ? most : a;
}

static inline u32 funnel(u32 amount, bool clamp) { return !clamp ? amount & 31 : amount < 32 ? amount : 32; }

INTEGER(mov, A[l])
INTEGER(add, a + b)
INTEGER(sub, a - b)
INTEGER(mul_lo, a * b)
INTEGER(mul_hi, high_product(a, b, type))
INTEGER(mad_lo, a * b + c)
INTEGER(mad_hi, high_product(a, b, type) + c)
INTEGER(mul24_lo, extend(a, (Type){type.kind, 24}) * extend(b, (Type){type.kind, 24}))
INTEGER(sad, c + (less(a, b, type) ? b - a : a - b))
INTEGER(div, quotient(a, b, type))
INTEGER(rem, b ? a - quotient(a, b, type) * b : ~0ull)
INTEGER(abs, (i64)a < 0 ? -a : a)
INTEGER(neg, -a)
INTEGER(min, less(a, b, type) ? a : b)
INTEGER(max, less(a, b, type) ? b : a)
INTEGER(and, a & b)
INTEGER(or, a | b)
INTEGER(xor, a ^ b)
INTEGER(not, ~a)
INTEGER(cnot, !a)
INTEGER(lop3, looked_up(a, b, c, d))
INTEGER(shl, SHIFT < bits ? a << SHIFT : 0)
INTEGER(shr, SIGNED_TYPE ? (u64)((i64)a >> (SHIFT < 63 ? SHIFT : 63)) : SHIFT < bits ? a >> SHIFT : 0)
INTEGER(shf_l, (b << 32 | a) << funnel(c, i->mode) >> 32)
INTEGER(shf_r, (b << 32 | a) >> funnel(c, i->mode))
INTEGER(popc, __builtin_popcountll(a))
INTEGER(clz, a ? __builtin_clzll(a) - (64 - bits) : bits)
INTEGER(brev, reversed(a, bits))
INTEGER(bfind, top_bit(a, type, i->mode))
INTEGER(bfe, extracted(a, b, c, type))
INTEGER(bfi, inserted(a, b, c, d))
INTEGER(prmt, permuted(b << 32 | a, c))
INTEGER(dp4a, byte_dot(a, b, type, i->source) + c)
INTEGER(selp, c & 1 ? a : b)
INTEGER(setp, (i->mode & (less(a, b, type) ? 1 : a == b ? 2 : 4)) != 0)
INTEGER(cvt, extend(extend(A[l], i->source), type))
INTEGER(cvt_sat, saturated(extend(A[l], i->source), i->source, type))
INTEGER(isspacep, a >> 56 == (i->space == GLOBAL ? 0 : i->space))
INTEGER(pack, a | b << bits | (i->count == 4 ? extend(c, type) << 2 * bits | d << 3 * bits : 0))

OPERATION(unpack) {
    EACH(l, lanes) {
        u64 whole = R(i->count)[l];
        for (int n = 0; n < i->count; n++) R(n)[l] = whole >> n * i->type.bits;
    }
}

// add.cc and addc, or with mode 1 sub.cc and subc, for which the flag is a borrow.
OPERATION(carrying) {
    u64 mask = ones(i->type.bits), *carry = w->registers[CARRY];
    EACH(l, lanes) {
        unsigned __int128 a = R(1)[l] & mask, b = R(2)[l] & mask;
        if (i->flags & CARRY_IN) b += carry[l] & 1;
        unsigned __int128 result = i->mode ? a - b : a + b;
        R(0)[l] = result;
        if (i->flags & CARRY_OUT) carry[l] = result >> i->type.bits & 1;
    }
}
