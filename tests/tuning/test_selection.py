import itertools

import numpy as np

from hidet_core.runtime.plan import Plan, Step
from hidet_core.runtime.signature import Signature
from hidet_tuning.selection import select_kernels


def winners(timer, candidates, kernels=None, rounds=21):
    steps = tuple(Step("step", "", (), kernel, (), ()) for kernel in kernels or range(len(candidates)))
    return select_kernels(Plan(Signature((), ()), (), steps, {}), candidates, timer, rounds)


def from_table(*rows):
    return lambda choices: [row[choice] for row, choice in zip(rows, choices, strict=True)]


def test_each_step_takes_its_best_clear_winner():
    assert winners(from_table([10, 8, 7], [10, 9.9], [10, 1, 5], [10]), [[1, 2], [1], [2], []]) == (2, 0, 2, 0)


def test_steps_of_one_kernel_are_judged_together():
    assert winners(from_table([10, 11], [10, 5]), [[1], [1]], kernels=[0, 0]) == (1, 1)


def test_a_winner_that_slows_the_next_step_loses_with_the_whole_plan():
    assert winners(lambda choices: [5, 17] if choices[0] else [10, 10], [[1], []]) == (0, 0)


def test_a_win_must_repeat():
    luck = itertools.cycle([1, 1, 1, 30, 30])
    assert winners(lambda choices: [next(luck) if choices[0] else 10], [[1]]) == (0,)


def test_noise_and_drift_seldom_choose_an_equal():
    random, drift = np.random.default_rng(0), itertools.count()

    def timer(choices):
        return [random.uniform(1, 1.8) * 0.999 ** next(drift)]

    assert sum(winners(timer, [[1, 2, 3]]) != (0,) for _ in range(100)) <= 2
