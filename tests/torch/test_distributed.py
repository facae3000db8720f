"""DTensor models on two gloo ranks, which share a cache. ranks.py has the cases."""

import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import ROOT, Sandbox

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def on_two_ranks(folder, *cases):
    sandbox, store = Sandbox(ROOT, LOOPBACK | {"HIDET_NUM_THREADS": "1"}), folder / uuid.uuid4().hex

    def run(rank):
        warnings = "-W", "error:the graph is not tuned", "-W", "error:these operators run"
        return sandbox.run(*warnings, "-m", "tests.torch.ranks", rank, store, *cases).stdout.splitlines()

    with ThreadPoolExecutor(2) as threads:
        ranks = [threads.submit(run, rank) for rank in range(2)]
    assert not (errors := [str(rank.exception()) for rank in ranks if rank.exception()]), "\n".join(errors)
    assert all([line for line in rank.result() if line in cases] == list(cases) for rank in ranks)


def test_a_sharded_block_matches_the_whole_one(tmp_path):
    on_two_ranks(tmp_path, "block")


@pytest.mark.long
def test_a_restart_builds_nothing(tmp_path):
    on_two_ranks(tmp_path, "block")
    on_two_ranks(tmp_path, "restart")


@pytest.mark.long
@pytest.mark.parametrize(
    "cases",
    [
        "sequence_parallel_at_any_length uneven_shards dtensors_in_and_out",
        "a_gathered_weight_is_gathered_on_every_call order_holds_where_ranks_use_different_results other_collectives",
        "settings tuned",
        "the_manuals_example",
    ],
    ids=["layouts", "order", "settings", "manual"],
)
def test_more(tmp_path, cases):
    on_two_ranks(tmp_path, *cases.split())


@pytest.mark.long
def test_the_example_runs_with_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
    done = Sandbox(tmp_path, LOOPBACK).run(*torchrun, ROOT / "examples/distributed/tensor_parallel.py")
    assert sorted(done.stdout.splitlines()) == [
        f"rank {rank} holds 25184 of 49984 weights, and matches the unsharded block" for rank in range(2)
    ]
