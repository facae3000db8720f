/* The interpreter of a plan's program, which the Python executor and the C export both call. */
#ifndef HIDET_PROGRAM_H
#define HIDET_PROGRAM_H

#include "abi.h"

/* Why it has stopped, if not for a kernel's failure. After a pause, it is resumed at the next instruction. */
enum { HIDET_STOP_PAUSE = 64, HIDET_STOP_REFUSED, HIDET_STOP_TOO_LARGE };
enum { HIDET_INSTRUCTION_WORDS = 5 };

/* Runs from the position `next`. Returns 0 at the end, or the position at which it stopped << 8 | the status.
 * Each step's time is added to `seconds`, unless that is null. */
HIDET_EXPORT int64_t hidet_interpret(const int64_t *table, int64_t next, void **buffers, int64_t *capacities,
                                     int64_t *r, double *seconds);

/* Makes a block hold `nbytes`, with its first `kept` as they were. A capacity of 0 means that there is none yet. */
bool hidet_reserve(void **block, int64_t *capacity, int64_t nbytes, int64_t kept);
HIDET_EXPORT void hidet_free_blocks(void **buffers, int64_t *capacities, int64_t count);

#endif
