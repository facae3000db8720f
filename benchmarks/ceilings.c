// ceilings THREADS: prints this machine's float32 FMA peak in GFLOP/s, and its read bandwidth in GB/s.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif
enum { STEPS = 1 << 22, BYTES = 1 << 29, HUGE_PAGE = 1 << 21, STREAMS = 4, TRIES = 5 };

typedef float vec __attribute__((vector_size(4 * LANES)));

typedef struct {
    pthread_t thread;
    const vec *data;
    size_t length;
    volatile float result;  // so that the work cannot be dropped
} share;

static void keep(share *own, vec sum) {
    for (int lane = 0; lane < LANES; lane++) own->result += sum[lane];
}

// Enough independent chains to hide the latency of every FMA unit, and few enough to stay in registers.
static void *multiply(void *argument) {
    share *own = argument;
    vec a = own->data[0], b = own->data[1], chain[CHAINS], sum = {0};
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) chain[i] = own->data[i];
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 32
        for (int i = 0; i < CHAINS; i++) chain[i] = chain[i] * a + b;
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) sum += chain[i];
    keep(own, sum);
    return NULL;
}

// Several streams, since the prefetcher keeps only so many lines in flight for each.
static void *stream(void *argument) {
    share *own = argument;
    size_t length = own->length / STREAMS;
    vec sum[STREAMS] = {{0}};
    for (size_t at = 0; at < length; at++)
#pragma GCC unroll 32
        for (int i = 0; i < STREAMS; i++) sum[i] += own->data[i * length + at];
#pragma GCC unroll 32
    for (int i = 0; i < STREAMS; i++) keep(own, sum[i]);
    return NULL;
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e9 * now.tv_sec + now.tv_nsec;
}

static void fail(const char *what) {
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static double shortest(void *(*work)(void *), share *shares, int threads) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        double start = nanoseconds();
        for (int i = 0; i < threads; i++)
            if (pthread_create(&shares[i].thread, NULL, work, &shares[i])) fail("cannot start a thread");
        for (int i = 0; i < threads; i++) pthread_join(shares[i].thread, NULL);
        double taken = nanoseconds() - start;
        if (!try || taken < best) best = taken;
    }
    return best;
}

int main(int count, char **arguments) {
    int threads = count == 2 ? atoi(arguments[1]) : 0;
    if (threads < 1) fail("usage: ceilings THREADS");
    share *shares = calloc(threads, sizeof *shares);
    vec *data = aligned_alloc(HUGE_PAGE, BYTES);
    if (!shares || !data) fail("out of memory");
#ifdef MADV_HUGEPAGE
    madvise(data, BYTES, MADV_HUGEPAGE);
#endif
    memset(data, 0x3f, BYTES);  // each float is about 0.75, so the chains neither overflow nor go subnormal
    size_t length = BYTES / sizeof(vec) / threads;
    for (int i = 0; i < threads; i++) shares[i] = (share){.data = data + i * length, .length = length};
    double flops = 2.0 * LANES * CHAINS * STEPS * threads / shortest(multiply, shares, threads);
    printf("%f %f\n", flops, BYTES / shortest(stream, shares, threads));
}
