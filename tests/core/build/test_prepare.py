import gc
import subprocess
import weakref
from unittest import mock

import numpy as np
import pytest

import hidet_core
import hidet_ops as ops
from hidet_core import HidetValueError, asarray, parameter, recording, symbol, trace_from
from hidet_core.graph import operator


def randn(*shape):
    return np.random.randn(*shape).astype(np.float32)


def layer(w, gain, rows="n"):
    x = symbol([rows, 24])
    with recording():
        return trace_from(x @ ops.transpose(ops.tanh(asarray(w))) + ops.exp(asarray(gain)), x)


def test_work_on_weights_is_compiled_and_done_once():
    w, gain, x = randn(40, 24), randn(40), randn(3, 24)
    with mock.patch.object(operator, "evaluate_task", side_effect=AssertionError):
        compiled = hidet_core.compile(layer(w, gain))
    assert [kernel.name for kernel in compiled.kernels] == ["matmul_add"]
    np.testing.assert_allclose(compiled(x).numpy(), x @ np.tanh(w).T + np.exp(gain), rtol=1e-4, atol=1e-5)


def test_parameters_are_bound_without_compiling():
    compiled, x = hidet_core.compile(layer(parameter("w", [40, 24]), parameter("gain", [1]))), randn(3, 24)
    assert sorted(map(str, compiled.parameters)) == ["gain: float32[1]", "w: float32[40, 24]"]
    with pytest.raises(HidetValueError, match="no weights; bind its parameters"):
        compiled(x)
    values = [{"w": randn(40, 24), "gain": randn(1)} for _ in range(2)]
    expected = [x @ np.tanh(each["w"]).T + np.exp(each["gain"]) for each in values]
    with mock.patch.object(subprocess, "run", side_effect=AssertionError):
        first = compiled.bind(values[0])
        second = first.bind(values[1])
    values[0]["w"][:] = 0
    for bound, wanted in zip([first, second], expected, strict=True):
        np.testing.assert_allclose(bound(x).numpy(), wanted, rtol=1e-4, atol=1e-5)


def test_mistakes_with_parameters():
    w = parameter("w", [40, 24])
    compiled = hidet_core.compile(layer(w, randn(40)))
    with pytest.raises(HidetValueError, match="no value is given for the parameter 'w'"):
        compiled.bind({"v": randn(40, 24)})
    with pytest.raises(HidetValueError, match=r"expected w: float32\[40, 24\], not float32\[24, 40\]"):
        compiled.bind({"w": randn(24, 40)})
    with pytest.raises(HidetValueError, match="two parameters named 'w'"):
        hidet_core.compile(layer(w, parameter("w", [40])))
    with pytest.raises(HidetValueError, match="'w' has no values"):
        w.numpy()
    with pytest.raises(HidetValueError, match="a fixed shape"):
        parameter("w", ["n"])


def test_packing_does_not_depend_on_the_batch():
    w, gain = randn(40, 24), randn(40)
    builds = [hidet_core.compile(layer(w, gain, rows)) for rows in ("n", 1, 500)]
    assert len({tuple(weight.numpy().tobytes() for weight in compiled.weights) for compiled in builds}) == 1


def test_the_original_of_a_packed_weight_is_dropped():
    w = randn(40, 24)
    original, compiled = weakref.ref(w), hidet_core.compile(layer(w, randn(40)))
    del w
    gc.collect()
    assert original() is None
    assert compiled(randn(1, 24)).shape == (1, 40)


def test_a_broadcast_weight_is_not_stored_at_full_size():
    x = symbol([300, 20])
    with recording():
        y = x + ops.broadcast(ops.exp(asarray(randn(20))), [300, 20]) * x + ops.full([300, 20], 2.0)
    assert [weight.shape for weight in trace_from(y, x).build().weights] == [(20,)]


def test_graphs_share_the_weights_of_equal_origin(tmp_path):
    def built(rows, name, function):
        x, w, gain = symbol([rows, 24]), parameter(name, [40, 24]), parameter("gain", [40])
        with recording():
            hidden = ops.tanh(w)  # a step that both of the weights below need
            y = x @ ops.transpose(hidden) + function(ops.sum(hidden, 1) * gain)
        hidet_core.compile(trace_from(y, x)).save(tmp_path / name)
        return hidet_core.load_compiled_graph(tmp_path / name)

    first, second = built(3, "w", ops.sin), built("n", "renamed", ops.cos)
    assert sorted(origin.parameters for origin in second.weight_origins) == [("renamed",), ("renamed", "gain")]
    w, gain, x = randn(40, 24), randn(40), randn(5, 24)
    made = zip(first.weight_origins, first.bind({"w": w, "gain": gain}).weights, strict=True)
    known = {origin.work: weight for origin, weight in made}
    reuse = [known.get(origin.work) for origin in second.weight_origins]
    bound = second.bind({"renamed": w, "gain": gain}, reuse=reuse)
    assert [weight.size for weight in bound.weights if weight not in reuse] == [40]
    np.testing.assert_allclose(bound(x).numpy(), x @ np.tanh(w).T + np.cos(np.tanh(w).sum(1) * gain), 1e-4, 1e-4)
    with pytest.raises(HidetValueError, match="an entry for each of 2 weights, not 1"):
        second.bind({"renamed": w, "gain": gain}, reuse=[None])
