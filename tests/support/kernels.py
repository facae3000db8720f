"""Run a hand-written kernel, or a bare definition, through a real build."""

from unittest import mock

from hidet_core import Operator, Schedule, Task, asarray, compute, input_like, recording, symbol, trace_from
from hidet_core.build.schedule import SCHEDULES
from hidet_core.ir import cast
from hidet_core.plugin.registry import Contribution, Hook


class ScriptedTask(Task):
    pass


def defined(define, *inputs, kind=Task):
    """The outputs of an operator whose definition is `define(*input nodes)`, a list of computed nodes."""
    nodes = [input_like(x, "x") for x in inputs]
    with recording():
        return Operator(inputs, {}, kind("test", nodes, define(*nodes))).outputs


def build_scripted(write, inputs, output_shape, dtype="float32", *, prologues=(), before=None, after=None):
    """A graph around one operator that runs `write(*input nodes, output node)`, a script, in place of zeros."""
    schedule = Schedule(
        "scripted",
        "cpu",
        lambda task, target: write(*task.inputs, *task.outputs),
        task=ScriptedTask,
        prologues=lambda task: prologues,
    )
    real = Hook.contributions

    def contributions(hook):
        return [Contribution(schedule, "test")] * (hook is SCHEDULES) + real(hook)

    operands = [before(x) if before else x for x in inputs]
    (y,) = defined(lambda *_: [compute("y", output_shape, lambda *i: cast(0, dtype))], *operands, kind=ScriptedTask)
    with mock.patch.object(Hook, "contributions", contributions):
        return trace_from(after(y) if after else y, inputs).build()


def run_scripted(write, arrays, output_shape, dtype="float32"):
    compiled = build_scripted(write, [symbol(a.shape, a.dtype) for a in arrays], output_shape, dtype)
    return compiled(*map(asarray, arrays)).numpy()
