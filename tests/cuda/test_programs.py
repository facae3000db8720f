"""Sorts, graphs whose course or sizes the data decides, and tuned ones."""

import re

import numpy as np
import pytest

import hidet
from hidet import ops
from hidet_ops.bits import BitcastOp
from hidet_tuning import records
from tests.cuda_rig import gpu
from tests.support.gpus import compile_for_gpu, source
from tests.support.operators import built, randn


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_is_stable_at_any_length(descending):
    run = built(lambda x: ops.argsort(x, 1, descending=descending), hidet.symbol([2, "n"]))
    for length in 0, 1, 2, 37, 1100:
        x = np.round(randn(2, length) * 3)
        x[0, ::7] = np.nan
        keys = np.nan_to_num(x, nan=99)
        np.testing.assert_array_equal(run(x)[0], np.argsort(-keys if descending else keys, 1, kind="stable"))


def test_memory_that_threads_share_across_a_barrier_is_not_restricted():
    def restricted(fn):
        (parameters,) = re.findall(r"kernel_\w+\((.*)\)", source(compile_for_gpu(fn, [[70]])))
        return ["__restrict__" in parameter for parameter in parameters.split(",")]

    assert restricted(ops.exp) == [True, True]
    assert restricted(ops.argsort) == [True, False, False]


def test_a_size_that_the_data_decides_runs_plainly_and_replayed():
    compiled = compile_for_gpu(lambda x: ops.nonzero(x) * 2, [["n"]])
    graph = compiled.cuda_graph()
    for x in np.float32([0, 3, 0, 1]), np.float32([1, 0, 0, 1]), np.float32([1, 1, 0, 1]), np.zeros(3, np.float32):
        for y in (
            compiled.run({"input_0": x})["output_0"],
            graph.run([x])[0].cpu().numpy(),
            graph.outputs[0].cpu().numpy(),
        ):
            np.testing.assert_array_equal(y.ravel(), 2 * x.nonzero()[0])


def test_a_loop_that_the_data_ends():
    def halve(x):
        return ops.loop(lambda i, y: [ops.max(y, 0) > 2, y / 2], [x], condition=ops.max(x, 0) > 1)

    assert compile_for_gpu(halve, [[2]]).run({"input_0": np.float32([16, 4])})["output_0"].tolist() == [1, 0.25]


def test_bitcast():
    x = randn(9, dtype="float16")
    (found,) = built(lambda x: BitcastOp(x, "int16").outputs, hidet.symbol([9], "float16"))(x)
    np.testing.assert_array_equal(found, x.view(np.int16), strict=True)


@pytest.mark.long
def test_the_tuner_finds_every_candidate_right(monkeypatch):
    """One that was not would be named in a warning, and that is an error here."""
    for name, value in gpu.environment().items():
        monkeypatch.setenv(name, value)
    compiled = compile_for_gpu(lambda a, b: ops.relu(a @ b), [[48, 64], [64, 64]], "float16", space=1)
    a, b = (np.random.randint(-3, 4, spec.shape).astype(np.float16) for spec in compiled.inputs)
    np.testing.assert_array_equal(compiled.run({"input_0": a, "input_1": b})["output_0"], np.maximum(a @ b, 0))


@pytest.mark.long
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_tuner_measures_a_gemm_inside_a_loop(monkeypatch, tmp_path):
    for name, value in gpu.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(records, "_folder", lambda: tmp_path)
    with hidet.option.context():
        hidet.option.tuning_budget(8)
        compiled = compile_for_gpu(lambda a: ops.loop(lambda i, y: y @ a, [a], 2), [[32, 32]], "float16", space=1)
    assert {"trace", "time"} <= {each["key"]["trial"] for each in records.all_documents()}
    a = np.random.randint(-1, 2, (32, 32)).astype(np.float16)
    np.testing.assert_array_equal(compiled.run({"input_0": a})["output_0"], a @ a @ a)


def test_random_numbers_are_those_of_the_cpu():
    def draw(device):
        x = hidet.symbol([50], device=device)
        compiled = hidet.trace_from(ops.rand_like(x, seed=7), x).build()
        return compiled.run({"input_0": np.zeros(50, np.float32)})["output_0"]

    np.testing.assert_array_equal(draw("cuda"), draw("cpu"))
