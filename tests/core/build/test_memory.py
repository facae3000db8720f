import itertools
import random

import hidet_ops as ops
from hidet_core import symbol, trace_from
from hidet_core.build.memory import Lifetime, assign_slots
from hidet_core.ir import Symbol, as_dim


def test_tensors_that_live_together_never_share_and_slots_are_as_few_as_can_be():
    rng, n = random.Random(0), Symbol("n")
    for _ in range(50):
        starts = [rng.randrange(30) for _ in range(40)]
        lives = [
            Lifetime(as_dim(rng.choice([1, n, n * n]) * rng.randrange(1, 9)), s, s + rng.randrange(8)) for s in starts
        ]
        assigned, slots = assign_slots(lives)
        for (a, i), (b, j) in itertools.combinations(zip(lives, assigned, strict=True), 2):
            assert i != j or a.last < b.first or b.last < a.first
        assert all(life.nbytes in slots[slot] for life, slot in zip(lives, assigned, strict=True))
        assert len(slots) == max(sum(life.first <= step <= life.last for life in lives) for step in range(40))


def test_a_small_tensor_leaves_the_large_slot_to_a_large_one():
    lives = [Lifetime(1000, 0, 0), Lifetime(10, 0, 0), Lifetime(8, 1, 1), Lifetime(900, 1, 1)]
    assert assign_slots(lives) == ([0, 1, 1, 0], [(1000, 900), (10, 8)])


def test_a_chain_needs_two_buffers():
    x = y = symbol(["n", 8])
    for _ in range(10):
        y = ops.barrier(y)
    assert len(trace_from(y, x).build()._plan.slots) == 2
