"""Tuning for real: candidates are compiled, and checked and timed in the worker process."""

import sys

import numpy as np
import pytest
from attrs import evolve

import hidet_ops as ops
from hidet_core import BuildError, PluginWarning, compile, parameter, symbol, trace_from
from hidet_tuning.process import TrialProcess
from hidet_tuning.trial import read_trial_file
from tests.support.tuning import double


def test_only_the_right_and_quick_candidate_stays(offer, monkeypatch):
    run = TrialProcess.run

    def impatient(process, trial, **options):
        """Only with the one that never ends, so that no stall of the machine can be taken for a hang."""
        (step,), [[number, *_]] = read_trial_file(*trial.files)[0].plan.steps, trial.candidates
        patience = 0.01 if step.choose(number).knobs == {"spin": 1 << 50} else 900
        return run(process, evolve(trial, patience=patience), **options)

    monkeypatch.setattr(TrialProcess, "run", impatient)
    faults = {
        "factor=2.01": ({"spin": 0, "factor": 2.01}, "7 of 7 elements differ"),
        "step=2": ({"spin": 0, "step": 2}, "that at [6] is nan"),
        "stray=": ({"spin": 0, "stray": 1 << 44}, "it crashes"),
        f"spin={1 << 50}": ({"spin": 1 << 50}, "it hangs"),
        "broken=True": ({"broken": True}, "it raised KeyError"),
    }
    offer(*(knobs for knobs, _ in faults.values()), {"spin": 300_000}, {"spin": 0, "scratch": True})
    graph = trace_from(double(symbol([7])))
    with pytest.warns(PluginWarning) as caught:
        compiled = graph.build(space=1)
    assert len(caught) == len(faults)
    for name, (_, reason) in faults.items():
        (message,) = (str(each.message) for each in caught if name in str(each.message))
        assert reason in message and "'double' of (direct call)" in message
    (kernel,) = compiled.kernels
    assert (kernel.schedule, kernel.knobs, kernel.alternatives) == ("double", {"spin": 0, "scratch": True}, ())
    x = np.arange(7, dtype=np.float32)
    assert compiled(x).tolist() == (2 * x).tolist()

    monkeypatch.setattr(TrialProcess, "run", None)  # a second build measures nothing, and still says what it left out
    with pytest.warns(PluginWarning) as again:
        assert graph.build(space=1).kernels == compiled.kernels
    assert len(again) == len(faults)


def test_a_candidate_must_be_right_at_sizes_that_its_tile_does_not_divide(offer):
    offer({"spin": 0, "step": 4}, {"spin": 1}, {"spin": 0, "factor": 2.000001})
    with pytest.warns(PluginWarning, match=r"step=4.* at the sizes \{'n': 3\}"):
        compiled = compile(trace_from(double(symbol(["n"]))), space=1, typical_sizes={"n": 64})
    alternatives = compiled.graph_execution.steps[0].alternatives
    assert {"spin": 1} in [alternative.knobs for alternative in alternatives]
    assert all(
        alternative.exact == ("factor" not in alternative.knobs) and "step" not in alternative.knobs
        for alternative in alternatives
    )


def test_checks_find_valid_indices_and_finite_logarithms_with_no_weights_given(offer):
    offer({"spin": 0, "factor": 3.0}, {"spin": 0}, prologues=lambda task: [0])
    ids = symbol([9], "int64")
    graph = trace_from(ops.log(double(ops.take(parameter("table", [3]), ids))), [ids])
    with pytest.warns(PluginWarning, match="factor=3.0.* 9 of 9 elements differ"):
        compiled = graph.build(space=1)
    assert [kernel.knobs for kernel in compiled.kernels] == [{"spin": 0}]
    values, chosen = np.float32([1, 2, 3]), np.arange(9) % 3
    np.testing.assert_allclose(compiled.bind({"table": values})(chosen).numpy(), np.log(2 * values[chosen]), 1e-6)


def test_a_worker_that_cannot_work_blames_no_candidate(offer, monkeypatch, tmp_path):
    offer({"spin": 0})
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(BuildError, match="worker died before it ran any candidate: exit status 1"):
        trace_from(double(symbol([7]))).build(space=1)
    assert not list((tmp_path / "tuning").glob("*.json"))
