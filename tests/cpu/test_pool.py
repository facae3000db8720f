import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import asarray, option, symbol, trace_from


def network(threads):
    np.random.seed(1)
    x, w = symbol(["n", 300]), asarray(np.random.randn(300, 200).astype(np.float32))
    with option.context():
        option.num_threads(threads)
        return trace_from(ops.layer_norm(ops.softmax(x @ w, -1)), x).build()


def test_the_thread_count_changes_no_bit():
    x = np.random.randn(333, 300).astype(np.float32)
    alone = network(1)(x).numpy()
    for threads in 2, 3, 7, 16:
        compiled = network(threads)
        for _ in range(20):
            np.testing.assert_array_equal(compiled(x).numpy(), alone)


def test_concurrent_callers_with_different_shapes_and_team_sizes():
    graphs = [network(threads) for threads in (1, 2, 3)]
    inputs = [np.random.randn(n, 300).astype(np.float32) for n in (0, 1, 7, 64, 130, 257)]
    expected = [graphs[0](x).numpy() for x in inputs]

    def call(turn):
        return np.array_equal(graphs[turn % 3](inputs[turn // 3 % 6]).numpy(), expected[turn // 3 % 6])

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, range(900)))


LIFE_CYCLE = """
import os, time, numpy as np
from tests.cpu.test_pool import network

def helpers():
    return set(os.listdir("/proc/self/task"))

compiled, x = network(3), np.ones((400, 300), np.float32)
expected = compiled(x).numpy()
assert network(3)(x) is not None and len(before := helpers()) >= 3
compiled(x)
assert helpers() <= before, "graphs must share one team"

if (child := os.fork()) == 0:
    os._exit(0 if np.array_equal(compiled(x).numpy(), expected) and len(helpers()) == 3 else 1)
assert os.waitpid(child, 0)[1] == 0, "a forked child must hire its own team"

def awake():
    states = [open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split()[0] for task in helpers()]
    return states.count("R") - 1

while awake():
    time.sleep(0.01)
assert np.array_equal(compiled(x).numpy(), expected)
"""


def test_helpers_are_shared_fall_asleep_and_return_after_a_fork(request):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, "-c", LIFE_CYCLE], check=True, timeout=300, cwd=request.config.rootpath, env=environment
    )


def test_a_failure_on_any_thread_raises_and_the_graph_still_works():
    ids = symbol(["n"], "int64")
    table = np.random.randn(50, 64).astype(np.float32)
    compiled = trace_from(ops.take(asarray(table), ids), ids).build()
    good = np.random.randint(-50, 50, 5000)
    for position in 0, 4999:
        bad = good.copy()
        bad[position] = 1 << 45
        with pytest.raises(IndexError, match="out of range"):
            compiled(bad)
        np.testing.assert_array_equal(compiled(good).numpy(), table[good])


ENDLESS = """
import os, sys, threading, time, numpy as np
import hidet, hidet_core
from tests.cpu.test_pool import network

hidet.option.num_threads(cores := hidet_core.usable_cores())
x, trips = hidet.symbol([256, 256]), 2**60
if sys.argv[1] == "parallel":
    (y,) = hidet.ops.loop(lambda i, v: [v @ v], [x], trips)
else:  # it takes the threads, and then has no more use for them
    (y,) = hidet.ops.loop(lambda i, v: [v * v], [(x @ x)[0, :1]], trips)
endless, short, ones = hidet.trace_from(y, x).build(), network(cores), np.ones((400, 300), np.float32)
expected = short(ones).numpy()
threading.Thread(target=endless, args=[np.eye(256, dtype=np.float32)], daemon=True).start()
time.sleep(0.2)
os._exit(0 if all(np.array_equal(short(ones).numpy(), expected) for _ in range(10)) else 1)
"""


@pytest.mark.parametrize("loop", ["parallel", "serial"])
def test_a_run_that_never_ends_does_not_stop_the_others(request, loop):
    subprocess.run([sys.executable, "-c", ENDLESS, loop], check=True, timeout=300, cwd=request.config.rootpath)
