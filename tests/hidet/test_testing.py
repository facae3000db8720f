"""Each check passes on what is right, and fails on a planted fault."""

import numpy as np
import pytest

from hidet import Operator, Task, asarray, ops
from hidet.testing import BACKEND_CASES, check_backend, check_operator, check_rule, check_schedule
from hidet_core import ResolveRule, Schedule, TensorPattern, compute, input_like
from hidet_core.build.schedule import SCHEDULES
from hidet_core.passes.resolve import RESOLVE_RULES
from hidet_core.tensor.storage import HostMemory
from hidet_ops.activation import ReluOp
from tests.support.gpus import strict_memory
from tests.support.graphs import Rewrite
from tests.support.marks import sampled
from tests.support.registry import scratch_registry as scratch_registry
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


def test_a_rule_that_changes_only_a_weight_has_fired():
    x, w, ones = TensorPattern.tensor(is_symbolic=True), TensorPattern.tensor(is_const=True), asarray(np.ones_like(X))
    rule = Rewrite([x * w], lambda matched: None if matched[w] is ones else [matched[x] * ones])
    with pytest.raises(AssertionError, match="should have left alone"):
        check_rule(rule, lambda x: x * asarray(X), X, fires=False)


def test_an_installed_rule_is_not_its_own_reference(scratch_registry):
    class AsAbs(ResolveRule):
        backend = "cpu"

        def resolve(self, op):
            return [abs(op.inputs[0])]

    class Undefined(Operator):
        def __init__(self, x):
            super().__init__([x], {}, None)

        def output_types(self):
            return [(self.inputs[0].shape, self.inputs[0].dtype)]

    scratch_registry.add(RESOLVE_RULES, (ReluOp, AsAbs()))
    with pytest.raises(AssertionError, match="once the rule has made"):
        check_rule((ReluOp, AsAbs()), ops.relu, np.tile(X, 1_000_000))  # too large for NumPy, so it is built
    with pytest.raises(ValueError, match=r"Undefined has no task.*check_operator"):
        check_rule((Undefined, AsAbs()), lambda x: Undefined(x).outputs[0], X)


@pytest.mark.parametrize("array", [X[:0], X - 9])
def test_a_rule_is_not_checked_on_no_numbers(array):
    x = TensorPattern.tensor()
    with pytest.raises(AssertionError, match="empty or all NaN"):
        check_rule(Rewrite([x + x], lambda matched: [3 * matched[x]]), lambda x: (y := ops.sqrt(x)) + y, array)


def test_an_operator():
    class Forgetful(Operator):
        def __init__(self, x, length=1):
            node = input_like(x, "x")
            super().__init__([x], {}, Task("head", [node], [compute("y", [length], lambda i: node[i])]))

    with pytest.raises(AssertionError, match="elements differ"):
        check_operator(ops.relu, np.abs, X)
    with pytest.raises(AssertionError, match=r"found float32\[3\], expected float64\[3\]"):
        check_operator(ops.abs, lambda x: np.abs(x.astype(float)), X)
    with pytest.raises(AssertionError, match=r"op\.attrs\) gives"):
        check_operator(lambda x: Forgetful(x, 2).outputs[0], lambda x: x[:2], X)


def schedule(*knobs, factor=2.0, **options):
    def doubling(task, target, **own):
        return implement(task, target, **{"spin": 0, "factor": factor} | own)

    offered = {"task": DoubleTask, "candidates": lambda task, target, space: knobs} | options
    return Schedule("double", "cpu", doubling, **offered)


def test_a_schedule():
    check_schedule(schedule({"scratch": True}), double, [["n"]])
    with pytest.raises(AssertionError, match=r"with the knobs \[\{'factor': 2.1\}\], on \[\(1,\)\]"):
        check_schedule(schedule({"scratch": True}, {"factor": 2.1}), double, [["n"]])
    with pytest.raises(AssertionError, match="applies to no task"):
        check_schedule(schedule(applies=lambda task, target: False), double, [["n"]])


@pytest.mark.parametrize("task", [DoubleTask, Task])
def test_an_installed_schedule_is_not_its_own_reference(scratch_registry, task):
    scratch_registry.add(SCHEDULES, wrong := schedule(factor=3.0, task=task))
    with pytest.raises(AssertionError, match="elements differ"):
        check_schedule(wrong, double, [["n"]])


def test_a_schedule_must_write_every_element():
    """The memory of an earlier, right result must not stand in for them."""
    with pytest.raises(AssertionError, match="'step': 2"):
        check_schedule(schedule({"step": 2}), double, [[301]], trials=0)


def test_a_schedules_small_results_are_held_to_their_own_size():
    with pytest.raises(AssertionError, match="elements differ"):
        check_schedule(schedule(factor=3.0), lambda x: double(x * 1e-7), [["n"]])


def test_a_schedule_is_not_checked_on_no_numbers():
    with pytest.raises(AssertionError, match="empty or all NaN"):
        check_schedule(schedule(factor=3.0), lambda x: double(x).reshape([-1, 128]), [["n"]])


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
