"""The blocking around the micro-kernel, which matmul and convolution share.

                  panels of packed b                 An item of work is one block of rows times one panel.
                 +------+------+------+              Threads take contiguous ranges of items.
    block of     | tile |      |      |
    row tiles    | tile | item |      |              for each slice of the depth:         the slice of the panel is
                 | tile |      |      |                  for each tile of the block:      in cache for every tile
                 +------+------+------+                      micro-kernel, prefetching the next slice
    next block   |      |      |      |                      after the last slice: store the tile, still in L1

Rows are dealt evenly among the tiles (49 rows make tiles of 5 and 6, not eight of 6 and one of 1). The order of
each sum depends on neither the blocks nor the threads, so neither changes a bit of the result. Only a *split* does:
the slices are then dealt among several items, whose sums a second loop adds up.
"""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from hidet_core import THREADS, PassContext, Schedule, Target, Task, TensorNode
from hidet_core.ir import Dim, Expr, as_dim, ceil_div, provable, volume
from hidet_cpu_schedules.encoding import FLOAT32, Encoding
from hidet_cpu_schedules.microkernel import RegisterTile, microkernel, multiply_tile, short_depth, tile_heights
from hidet_cpu_schedules.sharing import balanced_blocks, maximum, minimum, share
from hidet_lang import Script, as_tensor_pointer, grid, inline, prefetch, register_tensor, script, workspace
from hidet_lang.types import f32, i64

_TILES_PER_BLOCK = 32
_TILES_TO_HIDE_A_PANEL = 8
LINE = 16  # floats in a cache line

# A product of fewer tiles than this leaves threads idle, and is split if each part would still be this deep.
_FEW_TILES = 8
_SHALLOWEST_PART = 512


@frozen(kw_only=True)
class Gemm:
    """`c[place(batch, row, column)]` is a row of `a` times a column of `b`, for each of `batches`.

    A row is made of runs, each as deep as `depth` lines of a panel, which start at `row_start(batch, row)` plus each of
    `runs`, in `a` seen as flat. `b` is a sequence of panels, each of `len(runs) * depth` lines; those of a batch start
    at number `first_panel(batch)`. If the encoding has groups, each is a run, and has its `scales`.
    """

    tile: RegisterTile
    encoding: Encoding = FLOAT32
    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    runs: Sequence[Dim] = (0,)
    a: TensorNode
    b: TensorNode
    c: TensorNode
    scales: TensorNode | None = None
    row_start: Callable[[Expr, Expr], Dim]
    first_panel: Callable[[Expr], Dim]
    place: Callable[[Expr, Expr, Expr], Sequence[Dim]]


@frozen
class _Slices:
    """The depth in `count` slices: each run is cut into `parts`, or else `group` whole runs go together."""

    runs: int
    depth: Dim
    parts: Dim
    group: int

    @staticmethod
    def of(product: Gemm, nbytes: int, split: int) -> "_Slices":
        """Slices of at most `nbytes` of a panel, whose count is a multiple of `split`."""
        lines = max(1, nbytes // (product.encoding.line(product.tile.width) * product.b.dtype.nbytes))
        runs, depth = len(product.runs), product.depth
        fitting = max(1, lines // max(1, depth)) if isinstance(depth, int) and split == 1 else 1
        parts = maximum(ceil_div(depth, lines * split), 1) * split
        return _Slices(runs, depth, parts, -(-runs // -(-runs // fitting)))

    @property
    def count(self) -> Dim:
        return as_dim(ceil_div(self.runs, self.group) * self.parts)

    def extent(self, number: Expr) -> tuple[Any, Any, Any, Any]:
        """(first run, runs, first element of each, elements of each)"""
        run, part = number // self.parts * self.group, number % self.parts
        return run, minimum(self.group, self.runs - run), *share(part, self.parts, self.depth)


@inline
def flat_view(tensor: TensorNode) -> TensorNode:
    return as_tensor_pointer(~tensor[[0] * tensor.ndim], tensor.dtype, [volume(tensor.shape)])


def _default_split(product: Gemm) -> int:
    """It follows from the sizes alone, so that the number of threads changes no bit of the result."""
    mode = PassContext.current().configs.get("parallel_k", "default")
    if isinstance(mode, int):
        return mode
    tile, depth = product.tile, len(product.runs) * product.depth
    tiles = volume([product.batches, ceil_div(product.rows, tile.rows), ceil_div(product.columns, tile.width)])
    if mode == "disabled" or not isinstance(depth, int) or not isinstance(tiles, int) or not 0 < tiles < _FEW_TILES:
        return 1
    return max(1, min(depth // _SHALLOWEST_PART, 2 * _FEW_TILES // tiles))


def _default_block(product: Gemm, target: Target) -> int:
    """If all of `b` stays in the cache, a block has nothing to share, and finishing each row writes memory in order."""
    nbytes = volume([*product.b.shape, product.b.dtype.nbytes])
    return 1 if provable(nbytes <= 2 * target.caches[0]) else _TILES_PER_BLOCK


def gemm_candidates(product: Gemm, space: int) -> list[dict[str, Any]]:
    """Knobs for `tiled_gemm`. Each of space 1 changes one thing; space 2 adds their combinations."""
    blocks, shares = (1, 4, 12), ("rows", "panels")
    knobs: list[dict[str, Any]] = [{"by": by} for by in shares]
    knobs += [{"block": block} for block in blocks] + [{"slice_share": share} for share in (2, 16)]
    if space > 1:
        knobs += [
            {"by": by, "block": block, "slice_share": share, "height": product.tile.rows - lower}
            for by in shares
            for block in (*blocks, _TILES_PER_BLOCK)
            for share in (4, 32)
            for lower in (0, 1)
        ]
    if PassContext.current().configs.get("parallel_k") == "search":
        knobs += [{"split": split} for split in (1, 2, 4, 8, 16) if split != _default_split(product)]
    return knobs


def tiled_gemm(
    product: Gemm,
    target: Target,
    *,
    by: str | None = None,
    block: int | None = None,
    slice_share: int = 4,
    height: int | None = None,
    split: int | None = None,
) -> Script:
    """Threads share the work `by` "rows" or "panels". A block has up to `block` tiles, of up to `height` rows.

    A slice takes one part in `slice_share` of the second-level cache, where the next one and the rows must fit too.
    """
    tile, rows, columns, batches = product.tile, product.rows, product.columns, product.batches
    width, most, parts = tile.width, height or tile.rows, split or _default_split(product)
    block = block or _default_block(product, target)
    slices = _Slices.of(product, target.caches[1] // slice_share, parts)
    tiles, panels, turns = ceil_div(rows, most), ceil_div(columns, width), as_dim(slices.count // parts)
    encoding, lines = product.encoding, len(product.runs) * product.depth
    line_length, cache_line = encoding.line(width), LINE * f32.nbytes // encoding.b.nbytes
    run_depth = short_depth(product.depth) if provable(slices.parts == 1) else 0
    kernels = {h: microkernel(h, tile, encoding, alone=True, short_run=run_depth) for h in tile_heights(rows, most)}
    whole_panels = provable(columns % width == 0)
    # A tile's lines of the result, and of any residual, are too far apart for the processor to foresee.
    fetches_result = parts == 1 and not provable(volume([*product.c.shape, f32.nbytes]) <= target.caches[1] // 2)
    # Partial sums wait for the next slice. With only one slice, a single tile of them is enough.
    waiting = 1 if turns == 1 else block

    @script
    def kernel() -> None:
        a, b = flat_view(product.a), flat_view(product.b)
        scales = flat_view(product.scales) if product.scales else as_tensor_pointer(~b[0], f32, [0])
        runs = register_tensor(i64, [len(product.runs)])
        for number, offset in enumerate(product.runs):
            runs[number] = offset
        partial = workspace(encoding.result, [parts, batches, rows, columns]) if parts > 1 else None
        # A thread that keeps its rows finds them in its own cache in the next kernel, but must stream all of `b`.
        # That takes enough tiles to hide behind.
        by_rows = by == "rows" if by else batches * tiles >= THREADS * _TILES_TO_HIDE_A_PANEL
        blocks = balanced_blocks(ceil_div(tiles, block), tiles, batches * parts * (1 if by_rows else panels))
        for batch, item, part in grid(batches, blocks * panels, parts, attrs="ppp"):
            panel = item % panels if by_rows else item // blocks
            first_tile, block_tiles = share(item // panels if by_rows else item % blocks, blocks, tiles)
            pace = min(cache_line, ceil_div(line_length, block_tiles))
            sums = register_tensor(encoding.result, [waiting, most, width])
            starts = register_tensor(i64, [most])
            for turn in grid(turns):
                run, count, skip, depth = slices.extent(part * turns + turn)
                line = (product.first_panel(batch) + panel) * lines + run * product.depth + skip
                for t in range(block_tiles):
                    first, tall = share(first_tile + t, tiles, rows)
                    for i in range(tall):
                        starts[i] = product.row_start(batch, first + i) + skip * encoding.steps
                    slot = t if waiting > 1 else 0
                    operands = a, starts, ~runs[run], count, depth, ~b[line * line_length], ~sums[slot, 0, 0]
                    ahead = ~b[line * line_length + count * depth * (line_length + t * pace)]
                    of_columns = encoding.group and not encoding.is_integer
                    factors = ~scales[(panel * len(product.runs) + run) * width if of_columns else 0]
                    used = width if whole_panels else min(width, columns - panel * width)
                    if fetches_result and turn == turns - 1:
                        for i, j in grid(tall, ceil_div(used, LINE)):
                            prefetch(~product.c[product.place(batch, first + i, panel * width + j * LINE)])
                    multiply_tile(tall, kernels, *operands, turn > 0, ahead, pace, factors)
                    if turn == turns - 1:
                        for i, j in grid(tall, used, attrs=".v"):
                            if partial is None:
                                product.c[product.place(batch, first + i, panel * width + j)] = sums[slot, i, j]
                            else:
                                partial[part, batch, first + i, panel * width + j] = sums[slot, i, j]
        if partial is not None:
            for batch, i, j in grid(batches, rows, columns, attrs="ppv"):
                total = partial[0, batch, i, j]
                for part in range(1, parts):
                    total += partial[part, batch, i, j]
                product.c[product.place(batch, i, j)] = total

    return kernel


def gemm_schedule(name: str, task: type[Task], describe: Callable[[Any], Gemm]) -> Schedule:
    """The schedule for a class of tasks, each of which `describe` sees as a product."""
    return Schedule(
        name,
        "cpu",
        lambda task, target, **knobs: tiled_gemm(describe(task), target, **knobs),
        task=task,
        candidates=lambda task, target, space: gemm_candidates(describe(task), space),
    )
