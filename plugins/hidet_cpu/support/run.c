/* Runs a plan. A plan is data: for each step, the words
 *
 *     entry, number of buffers, number of sizes, each buffer's position, each size's position
 *
 * where the positions are in the caller's tables. sizes[0] is the number of threads.
 */
#include "pool.h"

/* Returns 0, or (the failed step + 1) << 8 | its status. `seconds`, unless null, receives each step's duration. */
HIDET_EXPORT int64_t hidet_run(const int64_t *plan, int64_t steps, void *const *buffers, const int64_t *sizes,
                               double *seconds) {
    hidet_context cx = {hidet_parallel_for, sizes[0], 0, 0};
    int64_t step = 0;
    for (; step < steps && !cx.status; step++) {
        int64_t entry = *plan++, num_buffers = *plan++, num_sizes = *plan++;
        void *its_buffers[num_buffers + 1];
        int64_t its_sizes[num_sizes + 1];
        for (int64_t i = 0; i < num_buffers; i++) its_buffers[i] = buffers[*plan++];
        for (int64_t i = 0; i < num_sizes; i++) its_sizes[i] = sizes[*plan++];

        double start = seconds ? hidet_now() : 0;
        hidet_step(&cx, entry, its_buffers, its_sizes);
        if (seconds) seconds[step] = hidet_now() - start;
    }
    hidet_release_team(&cx);
    return cx.status ? step << 8 | cx.status : 0;
}
