"""Check an operator against a reference in every way that it can run."""

import numpy as np

from hidet_core import DataType, Guard, Tensor, asarray, data_type, optimize, recording, symbol, trace_from
from hidet_core.ir import Expr
from tests.support.gpus import on_gpu, through_gpu
from tests.support.schedules import generic_only

# Where `check_operator` and `built` build. A fixture of tests/ops changes it.
BACKEND = "cpu"

# Relative to an element's magnitude, or to 1 if that is larger: a few roundings in each type.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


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


def _named(results, name="result"):
    if isinstance(results, list | tuple):
        results = dict(enumerate(results))
    if not isinstance(results, dict):
        return {name: results}
    return {path: leaf for key, part in results.items() for path, leaf in _named(part, f"{name}[{key!r}]").items()}


def _compare(leg, outputs, expected):
    for output, (name, wanted) in zip(outputs, expected.items(), strict=True):
        found, wanted, label = output.numpy(), np.asarray(wanted), f"{name}, {leg}"
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), label
        if tolerance := TOLERANCES.get(found.dtype.name):
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=label)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=label)


def _is_plain(value):
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | DataType | Expr | Guard)


def _trace(fn, arrays, shapes):
    inputs = [symbol(shape, array.dtype) for array, shape in zip(arrays, shapes, strict=True)]
    with recording():
        graph = trace_from(list(_named(fn(*inputs)).values()), inputs)
        for op in graph.nodes:
            twin = type(op)(*op.inputs, **op.attrs)
            assert _is_plain(list(op.attrs.values())), op
            assert (repr(twin), twin.output_types()) == (repr(op), op.output_types())
    return graph


def _legs(graph):
    """The ways to run `graph` on this test's back end."""
    placed = graph if BACKEND == "cpu" else on_gpu(graph)
    with generic_only():
        generic = placed.build()
    legs = {"generic": generic.run_async, "optimised": optimize(placed).build().run_async}
    if BACKEND == "cpu":
        return {"rebuilt": graph.forward, **legs}
    return {name: through_gpu(run) for name, run in legs.items()}


def check_operator(fn, reference, *arrays, shapes=None, more=()):
    """`fn` on tensors must give the shapes, dtypes and values that `reference` gives on `arrays`.

    Each returns one result, a list or a dict. `fn` is evaluated with NumPy, rebuilt from its attributes, optimised
    and built, and built as it stands on generic kernels. With `shapes`, one for each array with names for some of
    the sizes, both are also built for those, and run on `more` tuples of arrays too.
    """
    runs = []
    for given in [arrays, *more]:
        with np.errstate(all="ignore"):
            expected = _named(reference(*given))
        tensors = [asarray(array) for array in given]
        eager = _named(fn(*tensors))
        assert list(eager) == list(expected)
        assert all(isinstance(output, Tensor) for output in eager.values())
        _compare("eager", eager.values(), expected)
        runs.append((tensors, expected))

    graphs = [("static", _trace(fn, arrays, [array.shape for array in arrays]), runs[:1])]
    if shapes is not None:
        graphs.append(("symbolic", _trace(fn, arrays, shapes), runs))
    for kind, graph, its_runs in graphs:
        legs = _legs(graph)
        for tensors, expected in its_runs:
            for leg, run in legs.items():
                _compare(f"{kind} and {leg}, on {[x.shape for x in tensors]}", run(tensors), expected)


def built(fn, *inputs):
    """`fn` of symbols, built with no optimisation, as a function from arrays to a list of arrays."""
    graph = trace_from(fn(*inputs), list(inputs))
    run = graph.build().run_async if BACKEND == "cpu" else through_gpu(on_gpu(graph).build().run_async)
    return lambda *arrays: [output.numpy() for output in run([asarray(array) for array in arrays])]
