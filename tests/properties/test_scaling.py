"""The work of import and passes follows a graph's size. Calls are counted, so a busy machine changes nothing."""

import cProfile
import pstats

import pytest

import hidet_ops as ops
from benchmarks.scaling import SHAPES, make_model, stages
from hidet_core import optimize, recording, symbol, trace_from
from hidet_core.build.fuse import fuse
from hidet_cpu.backend import CpuBackend


def calls(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


@pytest.mark.long
@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_nodes_make_about_ten_times_the_calls(shape):
    models = [make_model(shape, nodes) for nodes in (20, 200, 2000)]
    _, small, large = (calls(lambda model=model: list(stages(model))) for model in models)
    assert large < 12 * small


def test_a_wide_operator_and_many_outputs_are_not_walked_for_each_branch():
    def count(width):
        x = symbol([4])
        ends = [ops.negative(-x[i % 4]) * float(i + 2) for i in range(width)]
        rows = [ops.negative(-ops.unsqueeze(y, 0)) for y in ends]
        graph = trace_from([ops.concat(rows, 0), *rows], x)
        return calls(lambda: fuse(optimize(graph), CpuBackend().target(None)))

    _, small, large = map(count, [4, 30, 240])
    assert large < 9 * small


def test_a_collapsed_chain_keeps_the_names_at_its_ends():
    x = y = symbol([2, 3])
    for i in range(301):
        with recording([f"n{i}"]):
            y = y.reshape([6] if i % 2 else [3, 2])
    (op,) = optimize(trace_from(y, x)).nodes
    assert op.sources == tuple(f"n{i}" for i in [*range(128), *range(173, 301)])
