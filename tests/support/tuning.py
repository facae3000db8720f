"""An operator whose schedule can be made slow, wrong or fatal by its knobs, and a stand-in for the tuner's worker."""

import pytest

from hidet_core import Operator, Schedule, Task, compute, input_like, option, symbol, trace_from
from hidet_core.build.schedule import SCHEDULES
from hidet_core.ir import float32, int64, primitives
from hidet_lang import cast, grid, script, workspace
from hidet_tuning import session
from hidet_tuning.measure import measure
from hidet_tuning.process import TrialProcess
from hidet_tuning.selection import select_kernels
from hidet_tuning.trial import Result, read_trial_file

SLOW = 3000  # sines for each element, beside one multiplication: no load on the machine hides that


class DoubleTask(Task):
    pass


class DoubleOp(Operator):
    def __init__(self, x):
        a = input_like(x, "x")
        super().__init__([x], {}, DoubleTask("double", [a], [compute("y", a.shape, lambda i: a[i] * 2.0)]))


def double(x):
    return DoubleOp(x).outputs[0]


def doubling(size=7):
    return trace_from(double(symbol([size])))


def knobs_of(compiled):
    return [kernel.knobs for kernel in compiled.kernels]


def implement(task, target, spin=SLOW, factor=2.0, step=1, stray=0, scratch=False, broken=False):
    """It skips the last `length % step` elements, and stores far away from its scratch memory if `stray`."""
    if broken:
        raise KeyError("tile")
    (x,), (y,) = task.inputs, task.outputs
    (length,) = x.shape

    @script
    def kernel():
        if scratch or stray:
            kept = workspace(float32, [length])
        if stray:
            kept[cast(x[0] * 0.0, int64) + stray] = 1.0  # by way of the data, or the language would refuse it
        for i in grid(length // step * step):
            idle = x[i]
            for _ in range(spin):
                idle = primitives.sin(idle)
            if scratch:
                kept[i] = x[i] * factor
                y[i] = kept[i] + idle * 0.0
            else:
                y[i] = x[i] * factor + idle * 0.0

    return kernel


@pytest.fixture
def offer(scratch_registry, tmp_path, monkeypatch):
    """`offer(knobs, ...)` registers a schedule with those candidates. The test has tuning records of its own."""
    monkeypatch.setattr("hidet_tuning.records._folder", lambda: tmp_path / "tuning")

    def register(*small, large=(), name="double", default={}, **options):  # noqa: B006 - never changed
        schedule = Schedule(
            name,
            "cpu",
            lambda task, target, **knobs: implement(task, target, **default | knobs),
            candidates=lambda task, target, space: large if space == 2 else small,
            **{"task": DoubleTask} | options,
        )
        scratch_registry.add(SCHEDULES, schedule)

    with option.context():
        yield register


class Oracle:
    """Answers trials without running them. `alone` and `in_place` give a step's seconds from its knobs and the sizes.

    Each trial moves the tuner's clock on by `cost`, and is noted in `trials` as (kind, knobs, sizes, first shape).
    """

    def __init__(self):
        self.alone = self.in_place = lambda knobs, sizes: 1 + knobs.get("spin", SLOW)
        self.trials, self.now, self.cost = [], 0.0, 1.0

    def __call__(self, trial):
        plan, self.now = read_trial_file(trial.files[0])[0].plan, self.now + self.cost
        if trial.kind == "trace":  # it runs only the defaults
            return measure(trial, lambda seconds: None)
        if trial.kind == "select":
            self.trials.append(("select", None, trial.sizes, None))

            def timer(choices):
                return [self.in_place(step.knobs, trial.sizes) for step in plan.choose(choices).steps]

            try:
                return Result(choices=list(select_kernels(plan, trial.candidates, timer, 9)))
            except ArithmeticError:
                return Result(fault="it crashes")
        (step,) = plan.choose(trial.candidates[0]).steps
        own, usual = self.alone(step.knobs, trial.sizes), self.alone({}, trial.sizes)
        self.trials.append((trial.kind, step.knobs, trial.sizes, step.inputs[0].shape))
        return Result(exact="factor" not in step.knobs, seconds=own, default_seconds=usual)

    def timed(self):
        return [(knobs, shape) for kind, knobs, _, shape in self.trials if kind == "time"]


@pytest.fixture
def oracle(monkeypatch):
    answer = Oracle()
    monkeypatch.setattr(TrialProcess, "run", lambda self, trial: answer(trial))
    monkeypatch.setattr(session, "monotonic", lambda: answer.now)
    return answer
