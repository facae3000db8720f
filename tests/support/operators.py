"""The operator tests' way to `hidet.testing.check_operator`, on each back end."""

import numpy as np

from hidet import testing
from hidet.testing.results import TOLERANCES as TOLERANCES
from hidet_core import asarray, data_type, trace_from
from tests.support.gpus import on_gpu, through_gpu

# Where `check_operator` and `built` build. A fixture of tests/ops changes it.
BACKEND = "cpu"


def randn(*shape, dtype="float32"):
    return np.asarray(np.random.randn(*shape)).astype(data_type(dtype).numpy)


def family(cases):
    """The `fn` and `reference` of `check_operator` for many `{name: (fn, reference)}`, which then share each build."""
    return (
        lambda *tensors: {name: fn(*tensors) for name, (fn, _) in cases.items()},
        lambda *arrays: {name: reference(*arrays) for name, (_, reference) in cases.items()},
    )


def on_torch(reference):
    """A reference on arrays, from one on torch tensors."""
    import torch  # noqa: PLC0415 - slow to load, and most references do without it

    return lambda *arrays: reference(*map(torch.from_numpy, arrays))


def check_operator(*arguments, **options):
    testing.check_operator(*arguments, device=BACKEND, **options)


def built(fn, *inputs):
    """`fn` of symbols, built with no optimisation, as a function from arrays to a list of arrays."""
    graph = trace_from(fn(*inputs), list(inputs))
    run = graph.build().run_async if BACKEND == "cpu" else through_gpu(on_gpu(graph).build().run_async)
    return lambda *arrays: [output.numpy() for output in run([asarray(array) for array in arrays])]
