"""Each check passes on what is right, and fails on a planted fault."""

import numpy as np
import pytest

from hidet import Operator, Task, ops
from hidet.testing import BACKEND_CASES, check_backend, check_operator, check_rule, check_schedule
from hidet_core import ResolveRule, Schedule, TensorPattern, compute, input_like
from hidet_core.tensor.storage import HostMemory
from hidet_ops.activation import ReluOp
from tests.support.gpus import strict_memory
from tests.support.graphs import Rewrite
from tests.support.marks import sampled
from tests.support.tuning import DoubleTask, double, implement

X = np.float32([-2, 0, 3])


def test_a_rule():
    x = TensorPattern.tensor()
    check_rule(Rewrite([x + x], lambda matched: [2 * matched[x]]), lambda x: x + x, X)
    with pytest.raises(AssertionError, match="once the rule has made"):
        check_rule(Rewrite([x + x], lambda matched: [3 * matched[x]]), lambda x: x + x, X)
    with pytest.raises(AssertionError, match="did not fire"):
        check_rule(Rewrite([x + x], lambda matched: None), lambda x: x + x, X)

    class AsAbs(ResolveRule):
        backend = "cpu"

        def resolve(self, op):
            return [abs(op.inputs[0])] if self.get_config("target").backend == "cpu" else None

    with pytest.raises(AssertionError, match="should have left alone"):
        check_rule((ReluOp, AsAbs()), ops.relu, X, fires=False)
    with pytest.raises(TypeError, match="pair"):
        check_rule(AsAbs(), ops.relu, X)


def test_an_operator():
    class Forgetful(Operator):
        def __init__(self, x, length=1):
            node = input_like(x, "x")
            super().__init__([x], {}, Task("head", [node], [compute("y", [length], lambda i: node[i])]))

    with pytest.raises(AssertionError, match="Mismatched elements"):
        check_operator(ops.relu, np.abs, X)
    with pytest.raises(AssertionError, match=r"found float32\[3\], expected float64\[3\]"):
        check_operator(ops.abs, lambda x: np.abs(x.astype(float)), X)
    with pytest.raises(AssertionError, match=r"op\.attrs\) gives"):
        check_operator(lambda x: Forgetful(x, 2).outputs[0], lambda x: x[:2], X)


def test_a_schedule():
    def schedule(*knobs, **options):
        offered = {"task": DoubleTask, "candidates": lambda task, target, space: knobs} | options
        return Schedule("double", "cpu", lambda task, target, **own: implement(task, target, spin=0, **own), **offered)

    check_schedule(schedule({"scratch": True}), double, [["n"]])
    with pytest.raises(AssertionError, match=r"with the knobs \[\{'factor': 2.1\}\], on \[\(1,\)\]"):
        check_schedule(schedule({"scratch": True}, {"factor": 2.1}), double, [["n"]])
    with pytest.raises(AssertionError, match="applies to no task"):
        check_schedule(schedule(applies=lambda task, target: False), double, [["n"]])


@pytest.mark.parametrize("case", BACKEND_CASES)
def test_the_cpu_conforms(case):
    check_backend("cpu", case)


@pytest.mark.parametrize("case", sampled(BACKEND_CASES, "memory", "bad_index", "donation"))
def test_cuda_conforms(case):
    with strict_memory():
        check_backend("cuda", case)


def test_a_faulty_back_end_does_not(monkeypatch):
    monkeypatch.setattr(HostMemory, "download", lambda self, storage: np.zeros_like(storage.owner))
    with pytest.raises(AssertionError, match="in the case 'memory'"):
        check_backend("cpu", "memory")
    with pytest.raises(ValueError, match="did you mean 'memory'"):
        check_backend("cpu", "memroy")
