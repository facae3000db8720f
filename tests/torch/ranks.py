"""What each rank of test_distributed.py runs: `python ranks.py RANK STORE CASE...`."""

import copy
import faulthandler
import sys
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import hidet_torch
from examples.distributed.tensor_parallel import WIDTH, Block
from hidet_core import UnsupportedError, option
from hidet_core.runtime import program
from hidet_torch.region import Region
from tests.support.manual import run_blocks
from tests.torch.compiling import compiled, refused

REGIONS = []


def watch():
    load = Region.__init__
    Region.__init__ = lambda self, *arguments: (load(self, *arguments), REGIONS.append(self))[0]


def host_calls():
    """The collectives of each region."""
    programs = [region.build.graph_execution.program for region in REGIONS]
    bodies = [program.instructions(each.body) if each else () for each in programs]
    return [[x.attributes["name"] for x in body if isinstance(x, program.HostCall)] for body in bodies]


def close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


def sharded_block(mesh):
    whole = Block().eval()
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {"output": RowwiseParallel(), "down": RowwiseParallel()}
    return whole, parallelize_module(copy.deepcopy(whole), mesh, plan)


def sharded_mlp(mesh, width=6):
    whole = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 4)).eval()
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return whole, parallelize_module(copy.deepcopy(whole), mesh, plan)


def block(mesh):
    (whole, sharded), x = sharded_block(mesh), torch.randn(2, 12, WIDTH)
    run = compiled(sharded, freezing=True)
    close(run(x), whole(x))
    assert host_calls() == [["all_reduce", "all_reduce"]]
    # The build has every weight as a constant, and of each matrix only a half.
    (region,) = REGIONS
    shapes = [spec.shape for spec in region.build.parameters]
    assert len(shapes) == len(list(whole.parameters())) and len(region.record["inputs"]) == 1
    assert sorted(shape for shape in shapes if len(shape) == 2) == [*[(32, 64)] * 3, (64, 32), (64, 128), (128, 64)]
    assert sharded.up.weight.to_local().untyped_storage().nbytes() == whole.up.weight.nbytes // 2

    other, other_sharded = sharded_block(mesh)
    sharded.load_state_dict(other_sharded.state_dict())
    hidet_torch.refresh()
    close(run(x), other(x))
    assert len(REGIONS) == 1


def restart(mesh):
    with mock.patch("hidet_core.build.pipeline.fuse", side_effect=AssertionError("it was built again")):
        block(mesh)


def sequence_parallel_at_any_length(mesh):
    whole = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4)).eval()
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    run = compiled(parallelize_module(copy.deepcopy(whole), mesh, plan))
    for length in 4, 6, 10:
        x = torch.randn(3, length, 4)
        close(run(x.chunk(2, 1)[dist.get_rank()].contiguous()), whole(x).chunk(2, 1)[dist.get_rank()])
    assert host_calls() == [["all_gather_into_tensor", "reduce_scatter_tensor"]] * 2


def uneven_shards(mesh):
    (whole, sharded), x = sharded_mlp(mesh, width=7), torch.randn(3, 4)
    close(compiled(sharded)(x), whole(x))


def dtensors_in_and_out(mesh):
    x = torch.randn(5, 6)
    run = compiled(lambda x: (x.exp().redistribute(placements=[Shard(1)]), x.sum(0).full_tensor()))
    moved, total = run(distribute_tensor(x, mesh, [Shard(0)]))
    assert isinstance(moved, DTensor) and moved.placements == (Shard(1),)
    close([moved.full_tensor(), total], [x.exp(), x.sum(0)])


def a_gathered_weight_is_gathered_on_every_call(mesh):
    """If it were folded, a rank that packed its weights again would wait for one that did not."""
    weight = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]))
    run = compiled(lambda x: x @ weight.redistribute(placements=[Replicate()]).to_local())
    close(run(torch.ones(1, 4)), torch.full((1, 4), 4.0))
    if dist.get_rank() == 1:
        weight.mul_(3)
    close(run(torch.ones(1, 4)), torch.full((1, 4), 8.0))


def order_holds_where_ranks_use_different_results(mesh):
    rank = dist.get_rank()

    def function(x):
        first, second = collectives.all_reduce(x, "sum", mesh), collectives.all_reduce(x * 10, "max", mesh)
        return second * 2 - first if rank else torch.cat([first[:0] + 1, second])

    close(compiled(function)(torch.full((3,), rank + 1.0)), torch.full((3,), 37.0 if rank else 20.0))
    assert host_calls() == [["all_reduce", "all_reduce"]]


def other_collectives(mesh):
    def function(x):
        dist.all_reduce(x)
        spread = collectives.all_to_all_single(x * (dist.get_rank() + 1), [2, 2], [2, 2], mesh)
        a, b = collectives.all_reduce_coalesced([spread + 1, x.T], "sum", mesh)
        return collectives.broadcast(spread, 1, mesh) + a, b + 1, collectives.all_reduce(x.T, "avg", mesh) + 1

    ours, theirs = (torch.arange(8.0).reshape(4, 2) + dist.get_rank() for _ in range(2))
    close([compiled(function)(ours), ours], [function(theirs), theirs])


def the_manuals_example(mesh):
    whole = nn.Sequential(OrderedDict(up=nn.Linear(4, 6), relu=nn.ReLU(), down=nn.Linear(6, 4))).eval()
    names = {each.__name__: each for each in (torch, parallelize_module, ColwiseParallel, RowwiseParallel)}
    (scope,), x = run_blocks("distributed", model=copy.deepcopy(whole), mesh=mesh, **names), torch.randn(3, 4)
    close(scope["model"](x), whole(x))
    assert host_calls() == [["all_reduce"]]


def settings(mesh):
    (whole, sharded), x = sharded_mlp(mesh), torch.randn(3, 4)
    with torch.enable_grad():
        close(result := compiled(sharded)(x), whole(x))
        with pytest.raises(UnsupportedError, match="no backward"):
            result.sum().backward()
    with torch.inference_mode():
        close(compiled(sharded, correctness_report=True)(x), whole(x))
    with refused(UnsupportedError, "steal_weights cannot free the shard"):
        compiled(sharded, steal_weights=True)(x)


def tuned(mesh):
    """A region that was not tuned would warn, and that is an error here."""
    (whole, sharded), x = sharded_mlp(mesh), torch.randn(3, 4)
    with option.context():
        option.tuning_budget(3)
        close(compiled(lambda x: sharded(x).relu(), search_space=1)(x), whole(x).relu())
    assert host_calls() == [[], []]


if __name__ == "__main__":
    rank, store, *cases = sys.argv[1:]
    faulthandler.dump_traceback_later(800, exit=True)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    watch()
    with torch.no_grad():
        for case in cases:
            torch._dynamo.reset()
            torch.manual_seed(0)
            REGIONS.clear()
            globals()[case](init_device_mesh("cpu", (2,)))
            print(case, flush=True)
    dist.barrier()
    dist.destroy_process_group()
