"""The blocking around the micro-kernel, which matmul and convolution share.

                     panels of B                     An item of work is one block of rows times one panel.
                 +------+------+------+              Threads take contiguous ranges of items.
    block of     | tile |      |      |
    row tiles    | tile | item |      |              for each slice of K:
                 | tile |      |      |                  pack the slice of the panel, unless B is prepacked
                 +------+------+------+                  for each tile of the block:
    next block   |      |      |      |                      micro-kernel, prefetching the next slice
                                                             after the last slice: store the tile, still in L1

Rows are dealt evenly among the tiles (49 rows make tiles of 5 and 6, not eight of 6 and one of 1). The order of
each sum depends on neither the blocks nor the threads, so neither changes a bit of the result. Only split-K does:
the slices are then dealt among several items, whose sums a second loop adds up.

Packing a slice costs about as much as multiplying it by four rows. With few rows, `gemv` reads B in place instead.
"""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hidet_core import THREADS, PassContext, Schedule, Target, Task, TensorNode
from hidet_core.ir import Dim, Expr, as_dim, ceil_div, provable, volume
from hidet_cpu_schedules.gemm import LINE, Gemm, flat_view
from hidet_cpu_schedules.gemv import gemv, suits_gemv
from hidet_cpu_schedules.microkernel import microkernel, multiply_tile, short_run, tile_heights
from hidet_cpu_schedules.panels import pack_columns, pack_rows
from hidet_cpu_schedules.sharing import balanced_blocks, maximum, minimum, share
from hidet_lang import Script, grid, inline, prefetch, register_tensor, script, workspace
from hidet_lang.types import f32, i64

_TILES_PER_BLOCK = 32
# So many tiles hide the time that a panel takes to arrive from memory; or that and the time to pack it.
_TILES_TO_HIDE_A_PANEL, _TILES_TO_HIDE_PACKING = 8, 32

# A GEMM of fewer tiles than this leaves threads idle, and is split if each part would still have this K.
_FEW_TILES = 8
_LEAST_SPLIT_K = 512


@frozen
class _Slices:
    """K in `count` slices: `group` runs go together, and are cut into `parts` at multiples of `grain`."""

    runs: int
    k: Dim
    parts: Dim
    group: int
    grain: int

    @staticmethod
    def of(gemm: Gemm, steps: int, split: int) -> "_Slices":
        """Slices of about `steps` rows of a panel at most, whose count is a multiple of `split`."""
        runs, k, grain = len(gemm.runs), gemm.k, gemm.tile.lanes if gemm.is_k_major else 1
        fitting = max(1, steps // max(1, k)) if isinstance(k, int) and split == 1 else 1
        group = runs if gemm.interleaved else -(-runs // -(-runs // fitting))
        parts = maximum(ceil_div(k, max(1, steps // group // grain) * grain * split), 1) * split
        return _Slices(runs, k, parts, group, grain)

    @property
    def count(self) -> Dim:
        return as_dim(ceil_div(self.runs, self.group) * self.parts)

    def extent(self, number: Expr) -> tuple[Any, Any, Any, Any]:
        """(first run, runs, first step of each, steps of each)"""
        run, grain = number // self.parts * self.group, self.grain
        first, length = (grains * grain for grains in share(number % self.parts, self.parts, ceil_div(self.k, grain)))
        steps = length if provable(self.k % grain == 0) else minimum(length, self.k - first)
        return run, minimum(self.group, self.runs - run), first, steps


class _Prepacked:
    """The slices of a B that is stored as panels. Each lies just after the one before."""

    tiles_to_hide = _TILES_TO_HIDE_A_PANEL

    def __init__(self, gemm: Gemm, nbytes: int, split: int) -> None:
        self.gemm, self.row = gemm, gemm.encoding.row_length(gemm.tile.width)
        self.slices = _Slices.of(gemm, max(1, nbytes // (self.row * gemm.b.dtype.nbytes)), split)
        self.kernel_options: dict[str, Any] = {}

    def _position(self, batch: Expr, panel: Expr, number: Expr) -> Any:
        gemm, (run, _, first, _) = self.gemm, self.slices.extent(number)
        return gemm.b_start(batch) + ((panel * len(gemm.runs) + run) * gemm.k + first) * self.row

    @inline
    def load(self, b: TensorNode, batch: Expr, panel: Expr, number: Expr, used: Dim) -> Any:
        """The address of the packed slice `number`."""
        return ~b[self._position(batch, panel, number)]

    @inline
    def ahead(self, b: TensorNode, batch: Expr, panel: Expr, number: Expr, t: Expr, tiles: Expr) -> Any:
        """What tile `t` of `tiles` prefetches of the slice after `number`: arguments for the micro-kernel."""
        _, count, _, steps = self.slices.extent(number)
        pace = min(LINE * f32.nbytes // b.dtype.nbytes, ceil_div(self.row, tiles))
        return ~b[self._position(batch, panel, number) + count * steps * (self.row + t * pace)], pace, 0


class _Unpacked:
    """The slices of a B that is packed on the fly. Each is made of segments of memory, `stride` apart."""

    tiles_to_hide = _TILES_TO_HIDE_PACKING

    def __init__(self, gemm: Gemm, nbytes: int, split: int) -> None:
        self.gemm, steps = gemm, max(gemm.tile.lanes, nbytes // (gemm.tile.width * f32.nbytes))
        self.slices, self.stride = _Slices.of(gemm, steps, split), gemm.strides[gemm.is_k_major]
        slices = self.slices
        longest = as_dim(slices.group * ceil_div(ceil_div(gemm.k, slices.grain), slices.parts) * slices.grain)
        self.longest = max(1, longest) if isinstance(longest, int) else steps
        self.segment = self.longest if gemm.is_k_major else gemm.tile.width
        self.kernel_options = {"segments": (gemm.b.dtype, self.segment)}

    def _position(self, batch: Expr, panel: Expr, number: Expr) -> Any:
        gemm, (run, _, first, _) = self.gemm, self.slices.extent(number)
        row = first * len(gemm.runs) if gemm.interleaved else run * gemm.k + first
        return gemm.b_start(batch) + row * gemm.strides[0] + panel * gemm.tile.width * gemm.strides[1]

    @inline
    def load(self, b: TensorNode, batch: Expr, panel: Expr, number: Expr, used: Dim) -> Any:
        gemm, (_, count, _, steps) = self.gemm, self.slices.extent(number)
        taps = len(gemm.runs) if gemm.interleaved else 1
        # In the workspace the next thread's buffer would follow, and the stride prefetcher would take lines from it.
        packed = register_tensor(f32, [self.longest, gemm.tile.width])
        pack = pack_columns(b.dtype, gemm.tile, taps) if gemm.is_k_major else pack_rows(b.dtype, gemm.tile)
        pack(~b[self._position(batch, panel, number)], self.stride, used, count * steps // taps, packed)
        return ~packed[0, 0]

    @inline
    def ahead(self, b: TensorNode, batch: Expr, panel: Expr, number: Expr, t: Expr, tiles: Expr) -> Any:
        gemm, (_, count, _, steps), width = self.gemm, self.slices.extent(number), self.gemm.tile.width
        following = panel * self.slices.count + number + 1
        start = self._position(batch, following // self.slices.count, following % self.slices.count)
        each = ceil_div(width if gemm.is_k_major else self.longest, tiles)
        pace = min(LINE * f32.nbytes // b.dtype.nbytes, ceil_div(each * self.segment, max(1, count * steps)))
        return ~b[start + t * each * self.stride], pace, self.stride


def _default_split(gemm: Gemm) -> int:
    """It follows from the sizes alone, so that the number of threads changes no bit of the result."""
    mode = PassContext.current().configs.get("parallel_k", "default")
    if isinstance(mode, int):
        return mode
    tile, k = gemm.tile, len(gemm.runs) * gemm.k
    tiles = volume([gemm.batches, ceil_div(gemm.m, tile.rows), ceil_div(gemm.n, tile.width)])
    if mode == "disabled" or not isinstance(k, int) or not isinstance(tiles, int) or not 0 < tiles < _FEW_TILES:
        return 1
    return max(1, min(k // _LEAST_SPLIT_K, 2 * _FEW_TILES // tiles))


def _default_block(gemm: Gemm, target: Target) -> int:
    """If a prepacked B stays in the cache, a block has nothing to share, and finishing each row writes in order."""
    nbytes = volume([*gemm.b.shape, gemm.b.dtype.nbytes])
    if gemm.strides:  # each block packs B again
        return 2 * _TILES_PER_BLOCK
    return 1 if provable(nbytes <= 2 * target.caches[0]) else _TILES_PER_BLOCK


def _candidates(gemm: Gemm, space: int) -> list[dict[str, Any]]:
    """Knobs for `_implement`. Each of space 1 changes one thing; space 2 adds their combinations."""
    if provable(suits_gemv(gemm)):
        return []
    blocks, shares = (1, 4, 12), ("rows", "panels")
    knobs: list[dict[str, Any]] = [{"by": by} for by in shares]
    knobs += [{"block": block} for block in blocks] + [{"slice_share": share} for share in (2, 16)]
    if space > 1:
        knobs += [
            {"by": by, "block": block, "slice_share": share, "height": gemm.tile.rows - lower}
            for by in shares
            for block in (*blocks, _TILES_PER_BLOCK)
            for share in (4, 32)
            for lower in (0, 1)
        ]
    if PassContext.current().configs.get("parallel_k") == "search":
        knobs += [{"split": split} for split in (1, 2, 4, 8, 16) if split != _default_split(gemm)]
    return knobs


@inline
def _blocked(
    gemm: Gemm,
    target: Target,
    *,
    by: str | None = None,
    block: int | None = None,
    slice_share: int = 4,
    height: int | None = None,
    split: int | None = None,
) -> None:
    """Threads share the work `by` "rows" or "panels". A block has up to `block` tiles, of up to `height` rows.

    A slice takes one part in `slice_share` of L2, where the next one and the rows must fit too.
    """
    tile, encoding, m, n, batches = gemm.tile, gemm.encoding, gemm.m, gemm.n, gemm.batches
    width, most, parts = tile.width, height or tile.rows, split or _default_split(gemm)
    block_tiles = block or _default_block(gemm, target)
    source = (_Unpacked if gemm.strides else _Prepacked)(gemm, target.caches[1] // slice_share, parts)
    tiles, panels, turns = ceil_div(m, most), ceil_div(n, width), as_dim(source.slices.count // parts)
    options = source.kernel_options | {"short_run": short_run(gemm.k) if provable(source.slices.parts == 1) else 0}
    kernels = {h: microkernel(h, tile, encoding, alone=not gemm.strides, **options) for h in tile_heights(m, most)}
    # A tile's lines of the result, and of any residual, are too far apart for the hardware prefetcher.
    fetches_result = parts == 1 and not provable(volume([*gemm.c.shape, f32.nbytes]) <= target.caches[1] // 2)
    # Partial sums wait for the next slice. With only one slice, a single tile of them is enough.
    waiting = 1 if provable(turns == 1) else block_tiles

    a, b = flat_view(gemm.a), flat_view(gemm.b)
    scales = flat_view(gemm.scales) if gemm.scales else None
    runs = register_tensor(i64, [len(gemm.runs)])
    for number, offset in enumerate(gemm.runs):
        runs[number] = offset
    partial = workspace(encoding.result, [parts, batches, m, n]) if parts > 1 else None
    # A thread that keeps its rows finds them in its own cache in the next kernel, but must stream all of B.
    by_rows = by == "rows" if by else batches * tiles >= THREADS * source.tiles_to_hide
    blocks = balanced_blocks(ceil_div(tiles, block_tiles), tiles, batches * parts * (1 if by_rows else panels))
    for batch, item, part in grid(batches, blocks * panels, parts, attrs="ppp"):
        panel = item % panels if by_rows else item // blocks
        first_tile, its_tiles = share(item // panels if by_rows else item % blocks, blocks, tiles)
        used = width if provable(n % width == 0) else min(width, n - panel * width)
        sums, starts = register_tensor(encoding.result, [waiting, most, width]), register_tensor(i64, [most])
        for turn in grid(turns):
            run, count, skip, steps = source.slices.extent(part * turns + turn)
            packed = source.load(b, batch, panel, part * turns + turn, used)
            factors = scales and ~scales[(panel * len(gemm.runs) + run) * width if encoding.is_fma else 0]
            for t in range(its_tiles):
                first, tall = share(first_tile + t, tiles, m)
                for i in range(tall):
                    starts[i] = gemm.row_start(batch, first + i) + skip * encoding.dot.depth
                slot = t if waiting > 1 else 0
                if fetches_result and turn == turns - 1:
                    for i, j in grid(tall, ceil_div(used, LINE)):
                        prefetch(~gemm.c[gemm.place(batch, first + i, panel * width + j * LINE)])
                operands = a, starts, ~runs[run], count, steps, packed, ~sums[slot, 0, 0], turn > 0
                ahead, pace, stride = source.ahead(b, batch, panel, part * turns + turn, t, its_tiles)
                multiply_tile(tall, kernels, *operands, ahead, pace, factors, stride)
                if turn == turns - 1:
                    for i, j in grid(tall, used, attrs=".v"):
                        if partial is None:
                            gemm.c[gemm.place(batch, first + i, panel * width + j)] = sums[slot, i, j]
                        else:
                            partial[part, batch, first + i, panel * width + j] = sums[slot, i, j]
    if partial is not None:
        for batch, i, j in grid(batches, m, n, attrs="ppv"):
            total = partial[0, batch, i, j]
            for part in range(1, parts):
                total += partial[part, batch, i, j]
            gemm.c[gemm.place(batch, i, j)] = total


def _implement(gemm: Gemm, target: Target, **knobs: Any) -> Script:
    is_split = "split" in knobs or isinstance(PassContext.current().configs.get("parallel_k"), int)

    @script
    def kernel() -> None:
        if not is_split and suits_gemv(gemm):
            gemv(gemm, target)
        else:
            _blocked(gemm, target, **knobs)

    return kernel


def gemm_schedule(name: str, task: type[Task], describe: Callable[[Any], Gemm]) -> Schedule:
    """The schedule for a class of tasks, each of which `describe` sees as a GEMM."""
    return Schedule(
        name,
        "cpu",
        lambda task, target, **knobs: _implement(describe(task), target, **knobs),
        task=task,
        candidates=lambda task, target, space: _candidates(describe(task), space),
    )
