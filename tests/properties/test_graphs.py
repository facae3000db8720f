"""Random graphs: optimised, against unoptimised, against NumPy."""

import random

import numpy as np

from hidet_core import asarray, optimize
from tests.properties.random_graphs import SIZES, Program
from tests.properties.seeds import seeds
from tests.support.fenced import fenced
from tests.support.schedules import VECTOR_UNITS, generic_only, pretend_target


def check(program, legs, runs=SIZES):
    for run, sizes in enumerate(runs):
        inputs = [asarray(fenced(x.arrays[run])) for x in program.inputs]
        for leg, function in legs.items():
            for position, (y, wanted) in enumerate(zip(function(inputs), program.outputs, strict=True)):
                found, expected, label = y.numpy(), wanted.arrays[run], f"output {position}, {leg}, at {sizes}"
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype), label
                if y.dtype.is_float():
                    np.testing.assert_allclose(
                        found.astype(float), expected.astype(float), 0, wanted.slack, True, label
                    )
                else:
                    np.testing.assert_array_equal(found, expected, label)


@seeds(30, 200)
def test_optimising_keeps_the_values(seed):
    program = Program(random.Random(seed), 14)
    print(program.graph, optimized := optimize(program.graph), sep="\n")
    check(program, {"as traced": program.graph.forward, "optimised": optimized.forward}, SIZES[:2])


@seeds(3, 40)
def test_building_keeps_the_values(seed):
    program, (width, registers) = Program(random.Random(f"built {seed}"), 18), VECTOR_UNITS[seed % len(VECTOR_UNITS)]
    print(program.graph)
    with pretend_target(vector_bytes=width, vector_registers=registers):
        with generic_only():
            plain = program.graph.build()
        optimized = optimize(program.graph).build()
    check(program, {"unoptimised": plain.run_async, "optimised": optimized.run_async})
