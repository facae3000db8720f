import pytest

from hidet_core import Guard, HidetError, TensorSpec
from hidet_core.ir import Symbol, float32
from hidet_core.runtime.plan import Plan, Step, bucket_of
from hidet_core.runtime.signature import Signature
from hidet_tuning.samples import sample_sizes, typical

BATCH, LENGTH = Symbol("batch"), Symbol("length")


def plan_of(shape, *conditions, flops=0):
    guards = tuple(Guard(condition, "it must") for condition in conditions)
    step = Step("step", "", (), 0, (), (), flops=flops)
    return Plan(Signature((TensorSpec("x", float32, shape),), (), guards), (), (step,), {})


def timed(plan, hints=()):
    return [tuple(sizes.values()) for sizes in sample_sizes(plan, hints)[0]]


def test_buckets_are_powers_of_two():
    assert bucket_of([0, 1, 2, 3, 4, 5, 128, 129]) == (0, 1, 2, 4, 4, 8, 128, 256)


def test_samples_satisfy_the_guards():
    assert timed(plan_of((BATCH, LENGTH))) == [(1, 128), (1, 16), (1, 1)]
    assert timed(plan_of((BATCH, LENGTH), LENGTH <= 77, LENGTH % 7 < 1)) == [(1, 77), (1, 14), (1, 7)]
    assert timed(plan_of((BATCH, LENGTH), BATCH >= 2))[0][0] >= 2


def test_samples_are_quick_to_run():
    assert timed(plan_of((BATCH, 3), flops=BATCH * 10**9)) == [(16,), (1,)]
    assert timed(plan_of((BATCH, 3), flops=BATCH * 10**12)) == [(1,)]


def test_hints_replace_the_guesses():
    plan = plan_of((BATCH, 3), BATCH > 5000)
    with pytest.raises(HidetError, match="give compile some as typical_sizes"):
        timed(plan)
    assert timed(plan, typical(plan.signature, [{"batch": 6000}, {"batch": 7000}, {"batch": 9000}])) == [
        (6000,),
        (9000,),
    ]


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"batch": 1, "lenght": 2}, "did you mean 'length'"),
        ({"batch": 1}, "no value for 'length'"),
        ({"batch": 0, "length": 2}, "positive whole number"),
        ({"batch": 1, "length": 99}, "cannot run at the typical_sizes.*it must"),
        ([1, 2], "must be a dict"),
    ],
)
def test_bad_hints_are_named(hints, message):
    with pytest.raises(HidetError, match=message):
        typical(plan_of((BATCH, LENGTH), LENGTH <= 77).signature, hints)
