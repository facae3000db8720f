/* Runs a plan's program: launches, branches, loops and the arithmetic of sizes. assembler.py writes the table.
 *
 * An instruction is an opcode and the four words a, b, c, d. A kernel's is followed by the positions of its buffers
 * and of its sizes. The registers `r` begin with the plan's symbols, so r[0] is the number of threads; a real number
 * is kept there as the bits of a double. A buffer with a capacity owns its block.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "pool.h"
#include "program.h"

enum {
    END, KERNEL, JUMP, UNLESS, CHECK, READ, ALLOCATE, APPEND, SWAP, CALL,
    MOVE, SELECT, ADD, SUB, MUL, FLOORDIV, DIV, MIN, MAX, EQ, LT, LE, WRAP,
    TO_REAL, TO_INTEGER, NARROW, FADD, FSUB, FMUL, FDIV, FMIN, FMAX, FEQ, FLT, FLE,
    FFLOOR, FCEIL, FTRUNC, FROUND, FSQRT, POLL,
};
enum { WORDS = HIDET_INSTRUCTION_WORDS, CACHE_LINE = 64, HUGE_PAGE = 2 << 20, SLACK_BYTES = 16 << 20 };

/* A loop pauses this often, so that Python can handle signals. */
#define POLL_SECONDS 0.1

/* It is read on every trip, and the coarse clock is several times quicker to read. */
static double rough_time(void) {
#ifdef CLOCK_MONOTONIC_COARSE
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
#else
    return hidet_now();
#endif
}

static double real(int64_t word) {
    double value;
    memcpy(&value, &word, sizeof value);
    return value;
}

static int64_t bits(double value) {
    int64_t word;
    memcpy(&word, &value, sizeof word);
    return word;
}

/* Returns whether it overflows, which must not pass: a size that has wrapped would get too little memory. */
static bool calculate(int64_t opcode, int64_t *result, int64_t x, int64_t y, int64_t z) {
    double u = real(x), v = real(y);
    switch (opcode) {
    case ADD: return __builtin_add_overflow(x, y, result);
    case SUB: return __builtin_sub_overflow(x, y, result);
    case MUL: return __builtin_mul_overflow(x, y, result);
    case FLOORDIV:
    case DIV:
        if (y == -1) return __builtin_sub_overflow(0, x, result);
        *result = y ? x / y - (opcode == FLOORDIV && x % y && (x < 0) != (y < 0)) : 0;
        break;
    case TO_INTEGER:
        if (!(fabs(u) < 0x1p63)) return true;
        *result = (int64_t)u;
        break;
    case MOVE: *result = x; break;
    case SELECT: *result = x ? y : z; break;
    case MIN: *result = x < y ? x : y; break;
    case MAX: *result = x > y ? x : y; break;
    case EQ: *result = x == y; break;
    case LT: *result = x < y; break;
    case LE: *result = x <= y; break;
    case WRAP: *result = (int64_t)((uint64_t)x << y) >> y; break;
    case TO_REAL: *result = bits((double)x); break;
    case NARROW: *result = bits((float)u); break;
    case FADD: *result = bits(u + v); break;
    case FSUB: *result = bits(u - v); break;
    case FMUL: *result = bits(u * v); break;
    case FDIV: *result = bits(u / v); break;
    case FMIN: *result = u < v || u != u ? x : y; break;
    case FMAX: *result = u > v || u != u ? x : y; break;
    case FEQ: *result = u == v; break;
    case FLT: *result = u < v; break;
    case FLE: *result = u <= v; break;
    case FFLOOR: *result = bits(floor(u)); break;
    case FCEIL: *result = bits(ceil(u)); break;
    case FTRUNC: *result = bits(trunc(u)); break;
    case FROUND: *result = bits(rint(u)); break;
    case FSQRT: *result = bits(sqrt(u)); break;
    }
    return false;
}

/* One that must grow is likely to again. One that a far larger run has left behind is given back. */
bool hidet_reserve(void **block, int64_t *capacity, int64_t nbytes, int64_t kept) {
    if (nbytes < 0 || nbytes >> 62) return false;
    bool grows = nbytes > *capacity, shrinks = !kept && (*capacity - SLACK_BYTES) / 4 > nbytes;
    if (*capacity && !grows && !shrinks) return true;
    int64_t size = nbytes + (*capacity && grows ? nbytes / 2 : 0) + CACHE_LINE;
    void *fresh;
    if (posix_memalign(&fresh, size >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, (size_t)size)) return false;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(fresh, (size_t)size, MADV_HUGEPAGE);
#endif
    if (*capacity) {
        memcpy(fresh, *block, (size_t)(kept < *capacity ? kept : *capacity));
        free(*block);
    }
    *block = fresh, *capacity = size;
    return true;
}

HIDET_EXPORT void hidet_free_blocks(void **buffers, int64_t *capacities, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (capacities[i]) free(buffers[i]);
}

static void launch(hidet_context *cx, const int64_t *words, void *const *buffers, const int64_t *r, double *seconds) {
    int64_t num_buffers = words[2], num_sizes = words[3];
    void *its_buffers[num_buffers + 1];
    int64_t its_sizes[num_sizes + 1];
    for (int64_t i = 0; i < num_buffers; i++) its_buffers[i] = buffers[words[WORDS + i]];
    for (int64_t i = 0; i < num_sizes; i++) its_sizes[i] = r[words[WORDS + num_buffers + i]];

    double start = seconds ? hidet_now() : 0;
    hidet_step(cx, words[1], its_buffers, its_sizes);
    if (seconds) seconds[words[4]] += hidet_now() - start;
}

HIDET_EXPORT int64_t hidet_interpret(const int64_t *table, int64_t next, void **buffers, int64_t *capacities,
                                     int64_t *r, double *seconds) {
    hidet_context cx = {hidet_parallel_for, r[0], 0, 0};
    int64_t here = next;
    double deadline = 0;
    while (!cx.status && table[here = next] != END) {
        const int64_t *words = table + here;
        int64_t a = words[1], b = words[2], c = words[3], d = words[4], end;
        next += WORDS;
        switch (words[0]) {
        case KERNEL:
            launch(&cx, words, buffers, r, seconds);
            next += b + c;
            break;
        case JUMP: next = a; break;
        case UNLESS: next = r[b] ? next : a; break;
        case CHECK: cx.status = r[a] ? 0 : HIDET_STOP_REFUSED; break;
        case READ:
            memcpy(r + a, (const char *)buffers[b] + c * sizeof *r, sizeof *r);
            cx.status = r[a] < 0 ? HIDET_STOP_REFUSED : 0;
            break;
        case ALLOCATE: cx.status = hidet_reserve(buffers + a, capacities + a, r[b], 0) ? 0 : HIDET_STOP_TOO_LARGE; break;
        case APPEND:
            if (__builtin_add_overflow(r[c], r[d], &end) || !hidet_reserve(buffers + b, capacities + b, end, r[c]))
                cx.status = HIDET_STOP_TOO_LARGE;
            else
                buffers[a] = (char *)buffers[b] + r[c];
            break;
        case SWAP: {
            void *block = buffers[a];
            int64_t capacity = capacities[a];
            buffers[a] = buffers[b], capacities[a] = capacities[b];
            buffers[b] = block, capacities[b] = capacity;
            break;
        }
        case CALL: cx.status = HIDET_STOP_PAUSE; break;
        case POLL:
            if (!deadline) deadline = rough_time() + POLL_SECONDS;
            else if (rough_time() > deadline) cx.status = HIDET_STOP_PAUSE;
            break;
        default: cx.status = calculate(words[0], r + a, r[b], r[c], r[d]) ? HIDET_STOP_TOO_LARGE : 0;
        }
    }
    hidet_release_team(&cx);
    return cx.status ? here << 8 | cx.status : 0;
}
