"""Flash attention on tensor cores: the scores never leave the registers.

    a block takes 64 queries, 16 to a warp, and keeps them in registers
        for each tile of 64 keys:                 the next keys and values are being copied meanwhile
            scores = q @ k, masked
            peak = the largest score so far       what has been summed is rescaled when it rises
            p = exp(scores - peak)                a box of sums is laid out as a left operand is, so p stays put
            total += sum(p);  out += p @ v
    out / total goes through shared memory to the epilogue

Tiles above a causal mask's diagonal, or beyond `key_lengths`, are skipped. The longest blocks start first.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import hidet_ops as ops
from hidet_core import Operator, PassContext, ResolveRule, Schedule, Target, Tensor, TensorNode, input_like
from hidet_core.ir import (
    Dim,
    Expr,
    broadcast_indices,
    ceil_div,
    float32,
    int64,
    logical_and,
    primitives,
    select,
    volume,
)
from hidet_cuda_schedules.prologues import is_free
from hidet_cuda_schedules.tensor_cores import SIDE, fetch_columns, fetch_rows, multiply_pair, spill, zeros
from hidet_cuda_schedules.tiles import Tiles, below, lanes_dividing
from hidet_lang import Script, as_tensor_pointer, attrs, cast, grid, inline, register_tensor, script, shared_tensor
from hidet_lang.cuda import (
    WARP,
    CudaTarget,
    blockIdx,
    coordinates,
    cp_async_commit_group,
    cp_async_wait_group,
    exp2,
    syncthreads,
    threadIdx,
    warp_reduce,
)
from hidet_ops.attention import AttentionOp, AttentionTask

_KEYS = 64
_LONGEST_HEAD = 128
# The lanes that share a row of a box.
_QUAD = 4


class FlashAttentionTask(AttentionTask):
    """Its keys are rows. `attrs` also has the inputs whose prologues are `free`."""


class FlashAttentionOp(Operator):
    def __init__(
        self, *inputs: Tensor, is_causal: bool, zero_rows: Any, free: tuple[int, ...], limited: bool = False
    ) -> None:
        nodes: list[TensorNode] = [input_like(x, name) for x, name in zip(inputs, "qkvml", strict=False)]
        task = FlashAttentionTask(nodes, is_causal, zero_rows, key_rows=True, limited=limited)
        task.attrs["free"] = free
        super().__init__(inputs, task.attrs, task)


class UseFlashAttention(ResolveRule):
    phase = "algorithm"
    backend = "cuda"

    def resolve(self, op: AttentionOp) -> list[Tensor] | None:
        (q, k, v, *_), (y,), configs = op.inputs, op.outputs, PassContext.current().configs
        has_cores = configs["target"].mma(y.dtype) and configs.get("mma") != "simt"
        if not configs.get("use_attention", True) or y.dtype.nbytes != 2 or not has_cores:
            return None
        fits = all(isinstance(size, int) and 0 < size <= _LONGEST_HEAD for size in (q.shape[-1], v.shape[-1]))
        stretched = q.shape[-2] != y.shape[-2] or (k.shape[-1] == 1 and v.shape[-2] != 1)  # by the mask
        if not fits or stretched or 0 in (y.size, k.size) or {q.dtype, k.dtype, v.dtype} != {y.dtype}:
            return None
        inputs, limited = op.fused_inputs()
        free = tuple(i for i, x in enumerate(inputs) if i == 0 or is_free(x))  # the queries are read only once
        (result,) = FlashAttentionOp(*inputs, **op.attrs, free=free, limited=limited).outputs
        return [result if result.shape == y.shape else ops.reshape(result, y.shape)]


def _element(x: TensorNode, batch: Sequence[Expr], row: Any, column: Any) -> Expr:
    return x[broadcast_indices([*batch, row, column], x.shape)]


@inline
def _tiles(x: TensorNode, stages: int, rows: int) -> Tiles:
    """Room for rows of `x`, padded to a power of two."""
    width = max(SIDE, 1 << (int(x.shape[-1]) - 1).bit_length())  # type: ignore[arg-type]
    return Tiles(shared_tensor(x.dtype, [stages, rows, width]))


def _fill(
    tiles: Tiles, stage: Dim, threads: int, x: TensorNode, batch: Sequence[Expr], first: Any, end: Dim | None = None
) -> None:
    """Rows from `end` on, by default those that `x` does not have, are zeros."""

    def inside(i: Expr, j: Expr) -> Expr:
        rows = x.shape[-2] if end is None else end
        return logical_and(below(first + i, rows, tiles.shape[0]), below(j, x.shape[-1], tiles.shape[1]))

    tiles.fill(stage, threads, inside, lambda i, j: _element(x, batch, first + i, j))


def _query(batch: Sequence[Expr], first: Expr, queries: Dim, strip: Expr, half: Expr) -> tuple[Expr, ...]:
    """The indices of one of a lane's rows. The last query stands in for those that are not there."""
    return *batch, primitives.min(first + strip * SIDE + half * 8, queries - 1)


@inline
def _mask(scores: TensorNode, task: AttentionTask, batch: Sequence[Expr], first_query: Expr, first_key: Expr) -> None:
    """`first_query` is the warp's."""
    (q, k, *_), lane = task.inputs, threadIdx.x % WARP
    strips, boxes = scores.shape[:2]
    keys, near = k.shape[-2], first_key + lane % _QUAD * 2
    query = partial(_query, batch, first_query + lane // _QUAD, q.shape[-2])
    if task.masks:
        for i, half, j, e in grid(strips, 2, boxes, 2, attrs="uuuv"):
            if below(near + j * 8 + e, keys, _KEYS):
                scores[i, j, half * 2 + e] = task.masked(
                    scores[i, j, half * 2 + e], (*query(i, half), near + j * 8 + e)
                )
    crosses_diagonal = task.attrs["is_causal"] and first_key + _KEYS - 1 > first_query
    if bool(task.limits) or crosses_diagonal or not below(first_key + _KEYS - 1, keys, _KEYS):
        for i, half in grid(strips, 2, attrs="uu"):
            seen = max(0, min(_KEYS, task.keys_seen(query(i, half), keys) - near))
            for j, e in grid(boxes, 2, attrs="uu"):
                scores[i, j, half * 2 + e] = select(j * 8 + e < seen, scores[i, j, half * 2 + e], -math.inf)


@inline
def _keys_needed(task: AttentionTask, batch: Sequence[Expr], first: Expr, height: int) -> Dim:
    """The most keys that any of a block's queries sees."""
    queries, keys = (x.shape[-2] for x in task.inputs[:2])
    if not task.limits:
        return task.keys_seen((*batch, first + height - 1), keys)
    most = cast(0, int64)
    for i in grid(min(height, queries - first)):
        most = primitives.max(most, task.keys_seen((*batch, first + i), keys))
    return most


@inline
def _online_softmax(scores: TensorNode, out: TensorNode, peaks: TensorNode, totals: TensorNode) -> None:
    """One step of the online softmax. Each lane's `totals` are its own until the end."""
    for i, half in grid(peaks.shape, attrs="uu"):
        largest = peaks[i, half]
        for j, e in grid(scores.shape[1], 2, attrs="uu"):
            largest = max(largest, scores[i, j, half * 2 + e])
        peak = warp_reduce("max", largest, _QUAD)
        shift = select(peak == -math.inf, 0.0, peak)  # a row that has seen no key yet must not turn to NaN
        rescale = exp2((peaks[i, half] - shift) * math.log2(math.e))
        peaks[i, half] = peak
        totals[i, half] *= rescale
        for j, e in grid(scores.shape[1], 2, attrs="uu"):
            scores[i, j, half * 2 + e] = exp2((scores[i, j, half * 2 + e] - shift) * math.log2(math.e))
            totals[i, half] += scores[i, j, half * 2 + e]
        for j, e in grid(out.shape[1], 2, attrs="uu"):
            out[i, j, half * 2 + e] *= rescale


@inline
def _divide(out: TensorNode, totals: TensorNode, zero_rows: Any, keys: Dim) -> None:
    for i, half in grid(totals.shape, attrs="uu"):
        total = warp_reduce("sum", totals[i, half], _QUAD)
        scale, kept = 1 / total, total > 0 if zero_rows == "nan" else total != 0 if zero_rows else keys > 0
        for j, e in grid(out.shape[1], 2, attrs="uu"):
            out[i, j, half * 2 + e] = select(kept, out[i, j, half * 2 + e] * scale, 0.0)


def _implement(task: FlashAttentionTask, target: CudaTarget, warps: int = 4, strips: int = 1) -> Script:
    """Each of the `warps` takes `strips` of 16 queries."""
    (q, k, v, *_), (y,) = task.inputs, task.outputs
    batches, queries, keys, mma = y.shape[:-2], y.shape[-2], k.shape[-2], target.mma(y.dtype)
    assert mma is not None
    height, threads, dtype = warps * strips * SIDE, warps * WARP, y.dtype
    blocks, head_steps, value_pairs = (
        ceil_div(queries, height),
        ceil_div(q.shape[-1], SIDE),
        ceil_div(v.shape[-1], SIDE),
    )

    @script
    def flash() -> None:
        attrs.func_kind = "cuda_kernel"
        attrs.cuda.grid_dim = volume([*batches, blocks])
        attrs.cuda.block_dim = threads
        *batch, number = coordinates(blockIdx.x, [*batches, blocks])
        first, own = (blocks - 1 - number) * height, threadIdx.x // WARP * strips * SIDE
        needed = _keys_needed(task, batch, first, height)
        count, end = ceil_div(needed, _KEYS), needed if task.limits else None

        q_tile, k_tiles, v_tiles = _tiles(q, 1, height), _tiles(k, 2, _KEYS), _tiles(v, 2, _KEYS)
        _fill(q_tile, 0, threads, q, batch, first)
        if count > 0:
            _fill(k_tiles, 0, threads, k, batch, 0, end)
            _fill(v_tiles, 0, threads, v, batch, 0, end)
        cp_async_commit_group()
        out, (peaks, totals) = zeros(strips, 2 * value_pairs), [register_tensor(float32, [strips, 2]) for _ in "ab"]
        for place in grid(strips, 2, attrs="uu"):
            peaks[place], totals[place] = -math.inf, 0.0
        left, right = register_tensor(dtype, [strips, head_steps, 8]), register_tensor(dtype, [8])
        cp_async_wait_group(0)
        syncthreads()
        for i, step in grid(strips, head_steps, attrs="uu"):
            fetch_rows(left, (i, step), q_tile, 0, own + i * SIDE, step * SIDE)

        for tile in range(count):  # type: ignore[arg-type]
            if tile + 1 < count:
                _fill(k_tiles, (tile + 1) % 2, threads, k, batch, (tile + 1) * _KEYS, end)
                _fill(v_tiles, (tile + 1) % 2, threads, v, batch, (tile + 1) * _KEYS, end)
            cp_async_commit_group()
            scores = zeros(strips, _KEYS // 8)
            for step, pair in grid(head_steps, _KEYS // SIDE, attrs="uu"):
                fetch_columns(right, (), k_tiles, tile % 2, pair * SIDE, step * SIDE, True)
                for i in grid(strips, attrs="u"):
                    multiply_pair(mma, ~left[i, step, 0], right, (), scores, i, pair)
            _mask(scores, task, batch, first + own, tile * _KEYS)
            _online_softmax(scores, out, peaks, totals)
            for step in grid(_KEYS // SIDE, attrs="u"):
                weights = register_tensor(dtype, [strips, 8])
                for i, e in grid(strips, 8, attrs="uu"):
                    weights[i, e] = scores[i, 2 * step + e // 4, e % 4]
                for pair in grid(value_pairs, attrs="u"):
                    fetch_columns(right, (), v_tiles, tile % 2, pair * SIDE, step * SIDE, False)
                    for i in grid(strips, attrs="u"):
                        multiply_pair(mma, ~weights[i, 0], right, (), out, i, pair)
            cp_async_wait_group(0)
            syncthreads()

        _divide(out, totals, task.attrs["zero_rows"], keys)
        result = Tiles(as_tensor_pointer(v_tiles.memory, dtype, [1, height, v_tiles.shape[1]]))
        spill(out, result, own, 0)
        syncthreads()
        result.drain(
            lanes_dividing(y.shape[-1], dtype),
            threads,
            lambda i, j: logical_and(below(first + i, queries, height), below(j, y.shape[-1], result.shape[1])),
            lambda i, j: (y, (*batch, first + i, j)),
        )

    return flash


def _candidates(task: FlashAttentionTask, target: Target, space: int) -> list[dict[str, int]]:
    """At most 128 queries, which is what the values' memory can hold at the end."""
    shapes = [(2, 1), (8, 1), (4, 2)] if max(x.shape[-1] for x in task.inputs[:3]) <= 64 else [(2, 1), (8, 1)]
    return [{"warps": warps, "strips": strips} for warps, strips in shapes]


RULE = AttentionOp, UseFlashAttention()
SCHEDULE = Schedule(
    "flash_attention",
    "cuda",
    _implement,
    task=FlashAttentionTask,
    prologues=lambda task: task.attrs["free"],
    candidates=_candidates,
)
