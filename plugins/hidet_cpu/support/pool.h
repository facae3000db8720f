/* The thread pool, as the plan runner sees it. */
#ifndef HIDET_POOL_H
#define HIDET_POOL_H

#include "abi.h"

double hidet_now(void);

/* Leases a team of `cx->threads` on first use, and keeps it in `cx` until `hidet_release_team`. */
void hidet_parallel_for(hidet_context *cx, hidet_part part, const void *frame, int64_t count);
void hidet_release_team(hidet_context *cx);

#endif
