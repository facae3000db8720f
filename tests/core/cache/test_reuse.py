from unittest import mock

import numpy as np
import pytest

import hidet_core
import hidet_ops as ops
from hidet_core import PassContext, asarray, option, recording, symbol, trace_from
from hidet_core.build import pipeline
from hidet_core.cache import reuse
from hidet_core.tensor.device import as_device
from hidet_ops.arithmetic import TanhOp
from tests.support.operators import randn
from tests.support.processes import Sandbox

X = randn(3, 10)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path):
    with option.context():
        option.cache_dir(tmp_path)
        yield


def is_built(factor=0.5, activation=ops.tanh, **options):
    """Whether compiling a new model of 60 operators runs the passes. Either way it must give its own answer."""
    weights, x, expected = [randn(10, 10) / 8 for _ in range(20)], symbol(["n", 10]), X
    with recording():
        y = x
        for w in weights:
            y, expected = activation(y @ asarray(w)) + factor, np.tanh(expected @ w) + factor
    with mock.patch.object(pipeline, "specialize", wraps=pipeline.specialize) as specialize:
        compiled = hidet_core.compile(trace_from(y, x), **options)
    np.testing.assert_allclose(compiled(X.copy()).numpy(), expected, rtol=1e-4, atol=1e-5)
    assert compiled.parameters == []
    assert (compiled.source_dir / "kernels0.c").exists()
    assert compiled.source_dir.is_relative_to(option.get_cache_dir())
    return specialize.called


def test_a_build_serves_other_weights_and_nothing_else():
    assert [is_built(), is_built()] == [True, False]
    assert is_built(factor=0.25)
    assert is_built(shapes={"input_0": (3, 10)})
    assert is_built(donate={"input_0": "output_0"})
    with PassContext().set_parallel_k(nparts=2):
        assert is_built()
    with PassContext().set_verbose():
        assert [is_built(), is_built()] == [True, True]


def test_a_build_is_for_one_device_of_its_kind():
    y = x = symbol([4])
    for _ in range(50):
        y = ops.tanh(y)
    build = mock.Mock(side_effect=pipeline.build)
    with mock.patch.object(reuse, "build_fingerprint", return_value="the same kind of device"):
        for device in "cuda:0", "cuda:1", "cuda:0":
            reuse.build_or_reuse(trace_from(y, x), as_device(device), None, build)
    assert build.call_count == 2


def test_a_graph_with_anothers_operator_is_always_built():
    class MineOp(TanhOp):
        pass

    assert all(is_built(activation=lambda x: MineOp(x).outputs[0]) for _ in range(2))


def test_a_process_whose_code_was_upgraded_under_it_keeps_no_build(tmp_path):
    sandbox = Sandbox(tmp_path)
    sandbox.install("mine", "")
    script = """
        import os, time, hidet_core, mine_module
        if {upgraded}:
            os.utime(mine_module.__file__, ns=(time.time_ns(),) * 2)
        print(hidet_core.build_fingerprint())
    """
    during, after, later = (sandbox.script(script.format(upgraded=flag)).stdout for flag in (True, False, False))
    assert during != after == later
