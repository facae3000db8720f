// The scalar types and primitives that generated kernels use. NVRTC has no standard headers, and these need none.
#pragma once

#define HIDET_DEVICE __device__ __forceinline__

#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
#define INT64_MIN (-9223372036854775807L - 1)
#else
#include <stdint.h>
#endif

HIDET_DEVICE float inff() { return __int_as_float(0x7f800000); }
HIDET_DEVICE double inf() { return inff(); }

// A 16-bit float is its bits, so moving one converts nothing. Arithmetic widens it, and the result is rounded back.

struct f16 {
    uint16_t bits;
    static HIDET_DEVICE f16 round(float x) {
        f16 h;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(x));
        return h;
    }
    static HIDET_DEVICE f16 round_double(double x) {
        f16 h;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(h.bits) : "d"(x));
        return h;
    }
    HIDET_DEVICE operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};

struct bf16 {
    uint16_t bits;
    static HIDET_DEVICE bf16 round(float x) {
        bf16 h;
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h.bits) : "f"(x));
#else
        uint32_t word = __float_as_uint(x), upper = word >> 16;
        h.bits = x == x ? (word + 0x7fff + upper % 2) >> 16 : 0x7fff;
#endif
        return h;
    }
    HIDET_DEVICE operator float() const { return __uint_as_float((uint32_t)bits << 16); }
};

template <class To, class From> HIDET_DEVICE To hidet_bitcast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// These give NaN if either operand is.

HIDET_DEVICE float hidet_max(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || b != b ? b : a;
#endif
}

HIDET_DEVICE float hidet_min(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || b != b ? b : a;
#endif
}

// Integer division, as the core defines it: x / 0 is 0, x % 0 is x, and the lowest value over -1 wraps.

template <class T> HIDET_DEVICE T hidet_div(T a, T b) {
    if (T(-1) < T(0) && b == T(-1)) return T(0 - (uint64_t)a);
    return b ? T(a / b) : T(0);
}

template <class T> HIDET_DEVICE T hidet_fmod(T a, T b) { return T(a - (uint64_t)hidet_div(a, b) * b); }

template <class T> HIDET_DEVICE bool hidet_rounded_up(T a, T b) {
    return T(-1) < T(0) && b != 0 && (int64_t)(a ^ b) < 0 && hidet_fmod(a, b) != 0;
}

template <class T> HIDET_DEVICE T hidet_floordiv(T a, T b) { return hidet_div(a, b) - hidet_rounded_up(a, b); }
template <class T> HIDET_DEVICE T hidet_mod(T a, T b) { return hidet_fmod(a, b) + (hidet_rounded_up(a, b) ? b : 0); }

// A shift by the width or more, or by a negative amount, shifts everything out.

template <class T> HIDET_DEVICE T hidet_shl(T a, T b) { return (uint64_t)b < 8 * sizeof(T) ? T((uint64_t)a << b) : 0; }

template <class T> HIDET_DEVICE T hidet_shr(T a, T b) {
    return (uint64_t)b < 8 * sizeof(T) ? T(a >> b) : T(a >> (8 * sizeof(T) - 1) >> 1);
}

template <class T> HIDET_DEVICE T hidet_pow(T base, T exponent) {
    if (T(-1) < T(0) && (int64_t)exponent < 0) return base == T(-1) && exponent % 2 ? base : base == 1 || base == T(-1);
    uint64_t power = 1, square = base;
    for (uint64_t rest = exponent; rest; rest /= 2, square *= square) power *= rest % 2 ? square : 1;
    return T(power);
}

HIDET_DEVICE uint64_t hidet_wrap(double x) { return x >= 0 ? __double2ull_rz(x) : __double2ll_rz(x); }

// Python's % and // on floats.

template <class T> HIDET_DEVICE T hidet_float_mod(T a, T b) {
    T left = fmod(a, b);
    if (left == 0) return copysign(T(0), b);
    return (left < 0) == (b < 0) ? left : left + b;
}

HIDET_DEVICE double hidet_float_floordiv(double a, double b) {
    double left = fmod(a, b), whole = (a - left) / b;
    if (left != 0 && (left < 0) != (b < 0)) whole -= 1;
    return b == 0 ? a / b : whole == 0 ? copysign(0.0, a / b) : round(whole);
}

// The status word is in the host's memory. The first failure stays, since later ones may follow from it.
template <class T> HIDET_DEVICE T hidet_fail(int32_t *status, int64_t tag, int32_t failure) {
    if (!*(volatile int32_t *)status) *(volatile int32_t *)status = (int32_t)tag | failure;
    return T{};
}
