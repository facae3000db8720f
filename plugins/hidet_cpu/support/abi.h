/* What kernels and the runtime agree on. */
#ifndef HIDET_ABI_H
#define HIDET_ABI_H

#include <stdbool.h>
#include <stdint.h>

#define HIDET_EXPORT __attribute__((visibility("default")))

/* Runs iterations [begin, end) of a parallel loop on thread number `worker`. */
typedef void (*hidet_part)(const void *frame, int64_t begin, int64_t end, int64_t worker);

/* One run of a plan. Kernels reach the thread pool through it, so that every library shares one pool. */
typedef struct hidet_context {
    void (*parallel_for)(struct hidet_context *cx, hidet_part part, const void *frame, int64_t count);
    int64_t threads;
    int32_t status; /* nonzero once a kernel has failed */
    struct hidet_team *team;
} hidet_context;

typedef void (*hidet_kernel)(hidet_context *cx, void *const *buffers, const int64_t *sizes);

#endif
