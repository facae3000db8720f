"""Attention in one kernel, with an online softmax. No more than one tile of scores ever exists.

    parallel over heads, and chunks of their queries          heads that share keys are one head with more queries
        copy the chunk's queries
        for each block of keys:
            pack the block's keys (transposed) and values     through any prologue: slices, transposes, factors
            for each tile of queries:
                scores = queries @ keys, masked
                raise the running maxima, and shrink the running totals and results to match
                results += exp(scores - maxima) @ values
        store results / totals

The keys after the last one that a causal mask, a boolean mask or `key_lengths` leaves to a tile are never read.
"""

# mypy: disable-error-code="valid-type"

import math
from functools import cache
from typing import Any

from attrs import evolve

from hidet_core import Operator, ResolveRule, Schedule, Target, Tensor, TensorNode, input_like
from hidet_core.ir import Dim, Expr, broadcast_indices, ceil_div, primitives, provable, select, unravel, volume
from hidet_cpu_schedules.microkernel import microkernel, multiply_tile, register_tile, tile_heights
from hidet_cpu_schedules.sharing import balanced_blocks, minimum, share
from hidet_cpu_schedules.transpose import tile_transposer
from hidet_lang import (
    Script,
    attrs,
    cast,
    grid,
    inline,
    larger,
    register_tensor,
    script,
    shuffle,
    vload,
    vstore,
    workspace,
)
from hidet_lang.types import f32, i64
from hidet_ops.attention import AttentionOp, AttentionTask

# A vector's worth of keys is transposed on the stack, and the loops along a head are unrolled.
_LONGEST_HEAD = 2048


class FusedAttentionTask(AttentionTask):
    """Its keys are rows."""


class FusedAttentionOp(Operator):
    def __init__(self, *inputs: Tensor, is_causal: bool, zero_rows: Any, limited: bool = False) -> None:
        task = FusedAttentionTask([input_like(x, "x") for x in inputs], is_causal, zero_rows, True, limited)
        super().__init__(inputs, task.attrs, task)


class FuseAttention(ResolveRule):
    phase = "algorithm"
    backend = "cpu"

    def resolve(self, op: AttentionOp) -> list[Tensor] | None:
        (q, k, v, *_), (y,) = op.inputs, op.outputs
        sized = all(isinstance(size, int) and 0 < size <= _LONGEST_HEAD for size in (q.shape[-1], v.shape[-1]))
        stretched = q.shape[-2] == 1 != y.shape[-2] or k.shape[-1] == 1 != v.shape[-2]  # by the mask
        if not self.get_config("use_attention", True) or y.dtype.nbytes > f32.nbytes or not sized or stretched:
            return None
        inputs, limited = op.fused_inputs()
        return FusedAttentionOp(*inputs, **op.attrs, limited=limited).outputs


@inline
def _largest_lane(vector: Expr, distance: int) -> Expr:
    """The maximum, in every lane."""
    pairs = larger(vector, shuffle(vector, vector, [i ^ distance for i in range(vector.dtype.lanes)]))
    return pairs if distance == 1 else _largest_lane(pairs, distance // 2)


@cache
def _online_softmax(lanes: int, pitch: int, width: int) -> Script:
    """One step of the online softmax, for `height` rows of `count` vectors of scores, which become weights.

    A row's state is its results (`width` of them), then a vector of partial totals, then its maximum in every lane.
    A NaN is never the maximum, and reaches the total through its own exponential.
    """
    totals, peaks, state_pitch = width, width + lanes, width + 2 * lanes

    @script
    def online_softmax(scores: ~f32, height: i64, count: i64, states: ~f32, shifts: ~f32) -> None:
        attrs.func_kind = "cpu_internal"
        for i in range(height):
            before = vload(~states[i * state_pitch + peaks], lanes)
            peak = before
            for j in range(count):
                peak = larger(peak, vload(~scores[i * pitch + j * lanes], lanes))
            highest = _largest_lane(peak, lanes // 2)
            vstore(~states[i * state_pitch + peaks], highest)
            shift = select(highest == -math.inf, 0.0, highest)
            vstore(~shifts[i * lanes], shift)
            shrink = primitives.exp(before - shift)
            for j in list(range(0, peaks, lanes)):
                vstore(~states[i * state_pitch + j], vload(~states[i * state_pitch + j], lanes) * shrink)
        for i in range(height):
            shift = vload(~shifts[i * lanes], lanes)
            total = vload(~states[i * state_pitch + totals], lanes)
            for j in range(count):
                weights = primitives.exp(vload(~scores[i * pitch + j * lanes], lanes) - shift)
                vstore(~scores[i * pitch + j * lanes], weights)
                total += weights
            vstore(~states[i * state_pitch + totals], total)

    return online_softmax


def _implement(task: FusedAttentionTask, target: Target, key_share: int = 8, query_share: int = 4) -> Script:
    """A block of keys and values, and a chunk of queries and results, take these shares of the L2 cache."""
    (q, k, v, *_), (y,), masks, lanes = task.inputs, task.outputs, task.masks, target.lanes(f32)
    causal, zero_rows, length = task.attrs["is_causal"], task.attrs["zero_rows"], k.shape[-2]
    head_dim, columns = q.shape[-1], y.shape[-1]
    assert isinstance(head_dim, int) and isinstance(columns, int)

    # The innermost batch axes along which neither k nor v changes are just more queries.
    split = max(
        (y.ndim - x.ndim + a + 1 for x in (k, v) for a, size in enumerate(x.shape[:-2]) if size != 1), default=0
    )
    heads, queries = y.shape[:split], y.shape[split:-1]
    rows = volume(queries)

    key_tile = register_tile(target)
    value_tile = evolve(register_tile(target, columns), rows=key_tile.rows)
    most, tiles, key_width, value_width = key_tile.rows, ceil_div(rows, key_tile.rows), key_tile.width, value_tile.width
    padded_head_dim, value_panels = -(-head_dim // lanes) * lanes, -(-columns // value_width)
    padded_columns = value_panels * value_width
    row_bytes = (padded_head_dim + padded_columns) * f32.nbytes
    block = key_width * max(
        1, min(target.caches[1] // key_share // row_bytes, target.caches[0] // 4 // most // 4) // key_width
    )
    chunk_tiles = max(1, target.caches[1] // query_share // row_bytes // most)
    pitch, state_pitch = block + lanes, padded_columns + 2 * lanes

    heights = tile_heights(rows, most)
    wide, narrow = ({h: microkernel(h, key_tile, vectors=n, pitch=pitch) for h in heights} for n in (0, 1))
    weighing = {h: microkernel(h, value_tile, pitch=state_pitch) for h in heights}
    whole_panels = provable(length % key_width == 0) and not causal and not task.limits

    def read(x: TensorNode, *indices: Dim) -> Expr:
        return x[broadcast_indices(indices, x.shape)]  # type: ignore[arg-type]

    def of_key(x: TensorNode, head: tuple[Expr, ...], key: Expr, column: Expr) -> Expr:
        return read(x, *head, *[0] * (len(queries) - 1), key, column)

    @inline
    def keys_seen(query: tuple[Expr, ...]) -> Expr:
        """No key from this one on takes part."""
        end = cast(task.keys_seen(query, length), i64)
        for mask in [mask for mask in masks if mask.dtype.is_boolean()]:
            while end > 0:
                start, seen = (end - 1) // key_width * key_width, False
                for j in grid(end - start, attrs="v"):
                    seen |= read(mask, *query, start + j)
                if seen:
                    break
                end = start
        return end

    @inline
    def pack_block(head: tuple[Expr, ...], start: Expr, count: Expr, keys: TensorNode, values: TensorNode) -> None:
        strip = register_tensor(f32, [lanes, padded_head_dim])
        for group in grid(ceil_div(count, lanes)):
            first = group * lanes
            for i, d in grid(lanes, head_dim, attrs=".v"):  # the last key stands in for those that are not there
                strip[i, d] = of_key(k, head, start + min(first + i, count - 1), d)
            for d in range(0, padded_head_dim, lanes):
                transposed = ~keys[first // key_width, d, first % key_width]
                tile_transposer(lanes)(~strip[0, d], padded_head_dim, transposed, key_width)
        for i in grid(count):
            for panel, column in enumerate(range(0, columns, value_width)):
                for j in grid(min(value_width, columns - column), attrs="v"):
                    values[panel, i, j] = of_key(v, head, start + i, column + j)
                for j in grid(max(0, column + value_width - columns), attrs="v"):
                    values[panel, i, columns - column + j] = 0.0

    @script
    def attention() -> None:
        chunks = balanced_blocks(ceil_div(tiles, chunk_tiles), tiles, volume(heads))
        for *head, chunk in grid(*heads, chunks, attrs="p" * (split + 1)):
            kept = workspace(f32, [minimum(chunk_tiles, tiles) * most, head_dim])
            states = workspace(f32, [minimum(chunk_tiles, tiles) * most, state_pitch])
            keys = workspace(f32, [block // key_width, padded_head_dim, key_width])
            values = workspace(f32, [value_panels, block, value_width])
            scores, shifts = register_tensor(f32, [most, pitch]), register_tensor(f32, [most, lanes])
            ends, starts = register_tensor(i64, [chunk_tiles * most]), register_tensor(i64, [2, most])
            for i in range(most):
                starts[0, i], starts[1, i] = i * head_dim, i * pitch
            first_tile, its_tiles = share(chunk, chunks, tiles)
            top = first_tile * rows // tiles
            its_rows = (first_tile + its_tiles) * rows // tiles - top

            last = 0
            for i in range(its_rows):
                query = (*head, *unravel(top + i, queries))
                for d in grid(head_dim, attrs="v"):
                    kept[i, d] = read(q, *query, d)
                for j in list(range(0, state_pitch, lanes)):
                    vstore(~states[i, j], cast(-math.inf if j == state_pitch - lanes else 0.0, f32.vector(lanes)))
                ends[i] = keys_seen(query)
                last = max(last, ends[i])

            for number in grid(ceil_div(last, block)):
                start = number * block
                pack_block(head, start, min(block, last - start), keys, values)
                for t in range(its_tiles):
                    first, height = share(first_tile + t, tiles, rows)
                    count = 0
                    for i in range(height):
                        count = max(count, min(block, ends[first - top + i] - start))
                    if count > 0:
                        vectors = (count + lanes - 1) // lanes
                        panels = vectors // key_tile.vectors
                        left = ~kept[first - top, 0], ~starts[0, 0], starts, 1, head_dim
                        for panel in range(panels):
                            right, out = ~keys[panel, 0, 0], ~scores[0, panel * key_width]
                            multiply_tile(height, wide, *left, right, out)
                        if not whole_panels:
                            for j in range(vectors - panels * key_tile.vectors):
                                right, out = ~keys[panels, 0, j * lanes], ~scores[0, panels * key_width + j * lanes]
                                multiply_tile(height, narrow, *left, right, out)
                        for i in range(height):
                            seen = max(0, min(count, ends[first - top + i] - start))
                            if masks:
                                query = (*head, *unravel(first + i, queries))
                                for j in grid(seen, attrs="v"):
                                    scores[i, j] = task.masked(scores[i, j], (*query, start + j))
                            for j in range((vectors * lanes - seen + lanes - 1) // lanes):
                                vstore(~scores[i, seen + j * lanes], cast(-math.inf, f32.vector(lanes)))
                        _online_softmax(lanes, pitch, padded_columns)(
                            scores, height, vectors, ~states[first - top, 0], shifts
                        )
                        for panel in range(value_panels):
                            right, out = ~values[panel, 0, 0], ~states[first - top, panel * value_width]
                            weights = ~scores[0, 0], ~starts[1, 0], starts, 1, count
                            multiply_tile(height, weighing, *weights, right, out, resume=True)

            for i in range(its_rows):
                total = cast(0, f32)
                for j in grid(lanes, attrs="v"):
                    total += states[i, padded_columns + j]
                blank = {None: length == 0, "masked": total == 0, "nan": not total > 0}[zero_rows]
                scale = 1 / total
                for j in grid(columns, attrs="v"):
                    y[*head, *unravel(top + i, queries), j] = select(blank, 0.0, states[i, j] * scale)

    return attention


def _candidates(task: FusedAttentionTask, target: Target, space: int) -> list[dict[str, int]]:
    knobs = [{"key_share": 32}, {"key_share": 16}, {"query_share": 2}, {"query_share": 16}]
    return knobs + [{"key_share": k, "query_share": q} for k in (4, 16, 32) for q in (2, 8, 16) if space > 1]


SCHEDULE = Schedule(
    "attention",
    "cpu",
    _implement,
    task=FusedAttentionTask,
    prologues=lambda task: range(len(task.inputs)),
    candidates=_candidates,
)
