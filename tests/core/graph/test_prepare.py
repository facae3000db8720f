import gc
import subprocess
import weakref
from unittest import mock

import numpy as np

import hidet_core
import hidet_ops as ops
from hidet_core import asarray, recording, symbol, trace_from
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


def test_new_weights_are_prepared_without_compiling():
    compiled, w, gain, x = hidet_core.compile(layer(randn(40, 24), randn(40))), randn(40, 24), randn(40), randn(3, 24)
    with mock.patch.object(subprocess, "run", side_effect=AssertionError):
        compiled._prepare([asarray(w), asarray(gain)])
    np.testing.assert_allclose(compiled(x).numpy(), x @ np.tanh(w).T + np.exp(gain), rtol=1e-4, atol=1e-5)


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
