"""The conformance suite: what the core and its users expect of every back end."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hidet_core
import hidet_ops as ops
from hidet.ir import dtypes
from hidet.testing.building import Shapes, trace
from hidet.testing.results import compare, expect
from hidet_core import CompiledGraph, HidetIndexError, HidetValueError, Tensor, asarray, suggest, symbol, trace_from


def _random(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _check(device: str, fn: Callable[..., Any], shapes: Shapes, *runs: list[NDArray[Any]]) -> CompiledGraph:
    """One build must give, on each list of arrays, what the operators' definitions do."""
    graph, names = trace(fn, shapes, [x.dtype for x in runs[0]])
    compiled = hidet_core.compile(trace(fn, shapes, [x.dtype for x in runs[0]], device)[0], device=device)
    for arrays in runs:
        expected = dict(zip(names, graph.forward([asarray(x) for x in arrays]), strict=True))
        outputs = compiled.run_async([asarray(x, device=device) for x in arrays])
        expect(all(y.device.kind == compiled.device.kind for y in outputs), f"outputs must be on {device}")
        compare(f"on {[x.shape for x in arrays]}", outputs, expected)
    return compiled


def _rows(*counts: int, width: int = 5) -> list[list[NDArray[Any]]]:
    return [[_random(count, width)] for count in counts]


def _memory(device: str) -> None:
    for dtype in map(vars(dtypes).__getitem__, dtypes.__all__):
        for shape in (), (0, 3), (7, 3):
            array = np.abs(4 * _random(*shape)).astype(dtype.numpy)
            there = asarray(array, device=device)
            compare(f"{dtype} there and back", [there, there.copy()], {"tensor": array, "copy": array}, 0)


def _injective(device: str) -> None:
    def fn(x: Tensor) -> list[Tensor]:
        whole = (4 * x).astype("int32")
        return [
            ops.where(x > 0, ops.exp(x), ops.sqrt(x)),
            ops.maximum(ops.log(x), 0.5),
            ops.mod(whole, 3),
            x.astype("float16"),
            x < 1,
        ]

    _check(device, fn, [["n", 5]], *_rows(0, 1, 37))


def _movement(device: str) -> None:
    def fn(x: Tensor) -> list[Tensor]:
        return [
            x,
            x.reshape([-1]),
            ops.concat([x.transpose(0, 1), ops.pad(x[:, ::-2], [0, 1, 0, 1]).transpose(0, 1)], 1),
        ]

    _check(device, fn, [["n", 5]], *_rows(1, 0, 9))


def _reductions(device: str) -> None:
    def fn(x: Tensor) -> list[Tensor]:
        return [ops.sum(x, [0]), ops.argmax(x, 1), ops.softmax(x, 1), ops.layer_norm(x), ops.cumsum(x, 0)]

    _check(device, fn, [["n", 5]], *_rows(0, 1, 33))


def _fusion(device: str) -> None:
    def fn(x: Tensor) -> list[Tensor]:
        weight, bias = (asarray(_random(*shape), device=x.device) for shape in ([5, 7], [7]))
        product = abs(x) @ (2 * weight) + bias
        return [product, ops.relu(product).transpose(0, 1)]

    _check(device, fn, [["n", 5]], *_rows(3, 1, 0))


def _scatter_and_sort(device: str) -> None:
    def fn(x: Tensor, places: Tensor) -> list[Tensor]:
        return [ops.scatter(x, places, x, 1, "sum"), ops.argsort(x)]

    places = np.arange(20).reshape(4, 5) % 3
    _check(device, fn, [["n", 5]] * 2, [_random(4, 5), places], [_random(0, 5), places[:0]])


def _sizes_from_data(device: str) -> None:
    _check(device, lambda x: ops.nonzero(x > 0), [["n", 5]], *_rows(6, 0), [-np.ones((2, 5), np.float32)])


def _bad_index(device: str) -> None:
    good = [_random(3), np.array([2, -3])]
    compiled = _check(device, ops.take, [[3], [2]], good)
    try:
        compiled.run(dict(zip(compiled.input_names, [good[0], np.array([0, 3])], strict=True)))
    except HidetIndexError:
        (after,) = compiled.run(dict(zip(compiled.input_names, good, strict=True))).values()
        compare("after an error", [asarray(after)], {"result": good[0][good[1]]})
    else:
        raise AssertionError("an index out of range must raise HidetIndexError")


def _donation(device: str) -> None:
    x = symbol([5, 5], device=device)
    graph = trace_from(x + x.transpose(0, 1), x)
    compiled = hidet_core.compile(graph, device=device, donate={graph.input_names[0]: graph.output_names[0]})
    given = asarray((array := _random(5, 5)).copy(), device=device)
    compare("donated", [compiled(given), given], dict.fromkeys(["output", "input"], array + array.T))


def _callers(device: str) -> None:
    compiled = _check(device, lambda x: x - ops.sum(x, [1], True), [["n", 5]], *_rows(2))
    arrays = [_random(count, 5) for count in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: compiled(asarray(x, device=device)), arrays))
    compare("from several threads", outputs, {f"{len(x)} rows": x - x.sum(1, keepdims=True) for x in arrays})


def _saving(device: str) -> None:
    weight, x = _random(5, 3), _random(4, 5)
    with tempfile.TemporaryDirectory() as folder:
        _check(device, lambda x: x @ asarray(weight, device=x.device), [["n", 5]], [x]).save(
            path := Path(folder, "graph.hidet")
        )
        loaded = hidet_core.load_compiled_graph(path)
        compare("once loaded", [loaded(asarray(x, device=device))], {"result": x @ weight})


_CASES = {
    case.__name__[1:]: case
    for case in (
        _memory,
        _injective,
        _movement,
        _reductions,
        _fusion,
        _scatter_and_sort,
        _sizes_from_data,
        _bad_index,
        _donation,
        _callers,
        _saving,
    )
}
BACKEND_CASES = tuple(_CASES)


def check_backend(device: str, *cases: str) -> None:
    """The installed back end of `device` must pass these of `BACKEND_CASES`; by default, all of them."""
    for case in cases or BACKEND_CASES:
        if case not in _CASES:
            raise HidetValueError(f"there is no case {case!r}; {suggest(case, BACKEND_CASES)}")
        try:
            _CASES[case](device)
        except Exception as error:
            error.add_note(f"in the case {case!r} of the conformance suite, on {device}")
            raise
