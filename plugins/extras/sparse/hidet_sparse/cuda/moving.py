"""The kernels that move features.

gather, scatter:  a thread for each row and tile of its channels. It looks the row up once for the whole tile, so a
                  wide tile reads fewer indices, and a narrow one makes more threads.

pool:             a block for each batch and channel, whose threads share that batch's rows
"""

from hidet_core import Schedule, Target, Task
from hidet_core.ir import accumulator_type, ceil_div, combine, float64, identity, primitives, unravel, volume
from hidet_lang import Script, attrs, cast, grid, register_tensor, script
from hidet_lang.cuda import block_reduce, blockIdx, flat_launch, threadIdx
from hidet_sparse.operators.features import PoolTask, pooled
from hidet_sparse.operators.groups import GatherTask, ScatterTask

_THREADS = 128


def _gather(task: Task, target: Target) -> Script:
    (x, sources, offsets), (y,), tile = task.inputs, task.outputs, task.attrs["tile"]
    members, height, channels = y.shape
    threads = [members, height, ceil_div(channels, tile)]

    @script
    def gather() -> None:
        number = flat_launch(volume(threads), _THREADS)
        if number < volume(threads):
            member, i, part = unravel(number, threads)
            row = sources[offsets[member], i] if i < sources.shape[1] else -1
            for j in grid(tile, attrs="v"):
                if channels % tile == 0 or part * tile + j < channels:
                    y[member, i, part * tile + j] = x[row, part * tile + j] if row >= 0 else 0

    return gather


def _scatter(task: Task, target: Target) -> Script:
    (products, starts, places, rank), (y,), tile = task.inputs, task.outputs, task.attrs["tile"]
    (count, channels), wide = y.shape, accumulator_type(y.dtype)
    threads = [count, ceil_div(channels, tile)]

    @script
    def scatter() -> None:
        number = flat_launch(volume(threads), _THREADS)
        if number < volume(threads):
            i, part = unravel(number, threads)
            sums, position = register_tensor(wide, [tile]), rank[i]
            for j in grid(tile, attrs="u"):
                sums[j] = 0
            for k in grid(starts.shape[0]):
                place = places[k, position]
                if place >= 0:
                    row = starts[k] + place
                    for j in grid(tile, attrs="v"):
                        if channels % tile == 0 or part * tile + j < channels:
                            sums[j] += cast(products[row, part * tile + j], wide)
            for j in grid(tile, attrs="v"):
                if channels % tile == 0 or part * tile + j < channels:
                    y[i, part * tile + j] = sums[j]

    return scatter


def _pool(task: Task, target: Target) -> Script:
    (x, boundaries), (y,), kind = task.inputs, task.outputs, task.attrs["kind"]
    fold = "max" if kind == "max" else "sum"

    @script
    def pool() -> None:
        attrs.func_kind = "cuda_kernel"
        attrs.cuda.grid_dim, attrs.cuda.block_dim = volume(y.shape), _THREADS
        batch, j = unravel(blockIdx.x, y.shape)
        first, end = primitives.max(boundaries[batch], 0), primitives.min(boundaries[batch + 1], x.shape[0])
        own = cast(identity(fold, float64), float64)
        for item in grid(ceil_div(end - first - threadIdx.x, _THREADS)):
            own = combine(fold, own, cast(x[first + item * _THREADS + threadIdx.x, j], float64))
        total = block_reduce(fold, own, _THREADS)
        if threadIdx.x == 0:
            y[batch, j] = pooled(kind, total, end - first)

    return pool


GATHER = Schedule("tiled_gather", "cuda", _gather, task=GatherTask)
SCATTER = Schedule("tiled_scatter", "cuda", _scatter, task=ScatterTask)
POOL = Schedule("global_pool", "cuda", _pool, task=PoolTask)
