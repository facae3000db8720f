"""`hidet_onnx.backend`, and ONNX's node tests on it."""

import unittest
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnx.backend.test
import pytest

from hidet_core import HidetError
from hidet_onnx import backend
from tests.support import onnx_suite
from tests.support.onnx_models import floats, make_model

SHARDS = 8  # so that the workers can share the node tests


def test_inputs_by_position_or_name_and_outputs_by_either():
    model = backend.prepare(make_model("float[n] x, float[n] w", "y = Sub(x, w)", w=floats(1, 1)))
    assert model.run(floats(3, 5))["y"].tolist() == [2, 4]
    assert model.run({"x": floats(3), "w": floats(7)})[0].tolist() == [-4]
    for wrong in [], {"z": floats(1)}, [np.zeros(2)]:
        with pytest.raises(HidetError):
            model.run(wrong)


def test_sequences_optionals_and_narrow_types_come_and_go():
    source = make_model("optional(seq(float[n])) s, int4[3] small", "t = Identity(s)  same = Identity(small)")
    source.graph.output[1].type.CopyFrom(source.graph.input[1].type)
    model, small = backend.prepare(source), np.array([-8, 0, 7], ml_dtypes.int4)
    for given in None, [], [[1], [2, 3]]:
        t, same = model.run([given and [floats(*row) for row in given], small])
        assert (t and [x.tolist() for x in t]) == given
        np.testing.assert_array_equal(same, small, strict=True)


def test_one_node_and_the_devices():
    (y,) = backend.run_node(
        onnx.helper.make_node("Softmax", ["x"], ["y"]), [np.zeros((1, 2, 2), np.float32)], opset_version=11
    )
    assert y.tolist() == [[[0.25, 0.25], [0.25, 0.25]]]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("ABACUS")


@pytest.mark.long
def test_onnxs_own_runner_drives_it():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runner = onnx.backend.test.BackendTest(backend).include(
            "^test_(abs|split_to_sequence_1|cast_FLOAT_to_INT4)_cpu$"
        )
    result = runner.test_suite.run(unittest.TestResult())
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) == 3


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_node_test_passes_or_is_refused(shard):
    operators = sorted(onnx_suite.cases_by_operator())[shard::SHARDS]
    outcomes = onnx_suite.run(operators)
    assert [outcome for outcome in outcomes if outcome.verdict in ("wrong", "crashed")] == []
    assert sum(outcome.verdict == "passed" for outcome in outcomes) >= 0.8 * len(outcomes)
    written = onnx_suite.PAGE.read_text()
    if f"onnx {onnx.__version__}," in written:  # another release has other tests
        starts = tuple(f"| {name} |" for name in operators)
        rows = {row for row in onnx_suite.page(outcomes).splitlines() if row.startswith(starts)}
        assert len(rows) == len(operators) and rows <= set(written.splitlines()), (
            "run python -m tests.support.onnx_suite"
        )
