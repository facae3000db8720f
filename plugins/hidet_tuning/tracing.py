"""What a plan with branches, loops or data-dependent dims really does, learnt by running it.

A copy of its program calls back before each launch, with the sizes that the step is about to get. Random inputs may be
refused, miss a branch, or never end a loop. So sets of them are tried in turn, until every step has run on some set.
"""

import time
from collections import Counter
from functools import partial

from attrs import evolve

from hidet_core import THREADS, Device, HidetValueError, TensorSpec
from hidet_core.ir import Symbol, symbols_in, uint8
from hidet_core.runtime import Step, Variant, program
from hidet_tuning.inputs import BAD_INPUTS, bytes_at, random_inputs
from hidet_tuning.trial import Result, Sizes, Trial

# Processor time, which does not grow with the load on the machine: for the loops of one run, and for all the runs.
_LOOP_SECONDS, _TOTAL_SECONDS = 3.0, 12.0
_EMPTY_RUNS = 3  # a step whose output is empty in so many is given up


def _symbols(step: Step, all_symbols: tuple[Symbol, ...]) -> list[Symbol]:
    dims = [step.flops, *(size for spec in step.inputs + step.outputs for size in spec.shape)]
    return [symbol for symbol in symbols_in([*(all_symbols[i] for i in step.sizes), *dims]) if symbol is not THREADS]


def _representative(step: Step, seen: list[Sizes]) -> list[Sizes]:
    """The largest, which is the one to time, then the median and the smallest."""
    ranked = sorted(seen, key=lambda sizes: -bytes_at(step.inputs + step.outputs, sizes))
    return [ranked[i] for i in dict.fromkeys([0, len(ranked) // 2, len(ranked) - 1])] if ranked else []


def trace(variant: Variant, device: Device, trial: Trial) -> Result:
    plan = variant.plan
    symbols = [_symbols(step, plan.symbols) for step in plan.steps]
    seen: Counter[tuple[int, tuple[int, ...]]] = Counter()  # the launches of one run, by step and values

    def note_launch(step: int, *values: int) -> None:
        seen[step, values] += 1

    def note_iteration() -> None:
        if time.thread_time() > deadline:
            raise HidetValueError("a loop does not end")

    def call(note: object, *carried: Symbol) -> program.HostCall:
        """The values travel as the shape of an empty tensor."""
        return program.HostCall("tuning.trace", (0,), (TensorSpec("", uint8, (0, *carried)),), (), {"note": note})

    def instrument(each: program.Instruction) -> list[program.Instruction]:
        if isinstance(each, program.Launch):
            return [call(partial(note_launch, each.step), *symbols[each.step]), each]
        return [evolve(each, body=(call(note_iteration), *each.body)) if isinstance(each, program.While) else each]

    traced = evolve(variant, plan=evolve(plan, program=plan.program.transform(instrument)))
    executor = traced.executor([weight.to(device=device) for weight in variant.weights or ()], device)
    launches, launch_sizes = [0] * len(plan.steps), [list[Sizes]() for _ in plan.steps]
    reached: Counter[int] = Counter()  # in how many runs
    kept, reason, end = [], "it launches nothing", time.thread_time() + _TOTAL_SECONDS
    for ranges in trial.ranges:
        if time.thread_time() > end:
            break
        inputs = [x.to(device=device) for x in random_inputs(plan.signature.inputs, trial.sizes, ranges)]
        seen.clear()
        deadline = time.thread_time() + _LOOP_SECONDS
        try:
            executor.dry_run(inputs, trial.threads, plan.defaults)
        except BAD_INPUTS as error:
            reason = str(error)
            continue
        useful = []
        for (position, values), count in seen.items():
            sizes = {symbol.name: value for symbol, value in zip(symbols[position], values, strict=True)}
            if bytes_at(plan.steps[position].outputs, sizes):  # an empty launch shows nothing
                useful.append((position, sizes, count))
        if not all(launches[position] for position, *_ in useful):
            kept.append(ranges)
            for position, sizes, count in useful:
                launches[position] += count
                launch_sizes[position].append(sizes)
        reached.update({position for position, _ in seen})
        if all(count or reached[position] >= _EMPTY_RUNS for position, count in enumerate(launches)):
            break
    if not kept:
        return Result(skip_reason=f"it accepts none of the random inputs ({reason})")
    return Result(ranges=kept, launches=launches, launch_sizes=list(map(_representative, plan.steps, launch_sizes)))
