"""The autotuner, which takes over a build whose search space is 1 or 2. `tuner.py` reads from top to bottom.

    samples         the input sizes at which to measure, and what a run does at each
    candidates      the schedules and knobs that may replace a kernel's default
    kernel_search   stage 1: each kernel's candidates are checked and timed alone, which gives a shortlist
    graph_search    stage 2: the shortlists are timed inside the whole plan, which gives the winners
    placement       whether a library or our own kernels run each composite

Every measurement is a `Trial`. The `session` looks its result up in the `records`, and otherwise hands it to a pool of
workers (`executors`). A `worker` runs it in a child `process` that may crash or hang: see `measure` and `tracing`.
The interleaved timer and the comparisons of arrays are exported, for whatever else times or checks code.
"""

from hidet_tuning.compare import mismatch, relative_error
from hidet_tuning.executors import Executor, WorkerPool
from hidet_tuning.timing import interleaved

__all__ = ["Executor", "WorkerPool", "interleaved", "mismatch", "relative_error"]
