"""The blocking around the micro-kernel, which matmul and convolution share.

                  panels of packed b                 An item of work is one block of rows times one panel.
                 +------+------+------+              Threads take contiguous ranges of items.
    block of     | tile |      |      |
    row tiles    | tile | item |      |              for each slice of the depth:         the slice of the panel is
                 | tile |      |      |                  for each tile of the block:      in cache for every tile
                 +------+------+------+                      micro-kernel, prefetching the next slice
    next block   |      |      |      |                      after the last slice: store the tile, still in L1

Rows are dealt evenly among the tiles (49 rows make tiles of 5 and 6, not eight of 6 and one of 1). The order of
each sum depends on neither the blocks nor the threads, so neither changes a bit of the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from hidet_core import THREADS, Target, TensorNode
from hidet_core.ir import Dim, Expr, as_dim, ceil_div, primitives, select, volume
from hidet_cpu_schedules.microkernel import RegisterTile, microkernel
from hidet_lang import Script, as_tensor_pointer, grid, inline, register_tensor, script
from hidet_lang.types import f32, i64

_TILES_PER_BLOCK = 32
_TILES_TO_HIDE_A_PANEL = 8
# With this many items for each thread, one more or less hardly matters.
_PLENTY = 8
_LINE = 16  # floats in a cache line


@frozen(kw_only=True)
class Product:
    """`c[place(batch, row, column)]` is a row of `a` times a column of `b`, for each of `batches`.

    A row is made of runs of `depth` elements, which start at `row_start(batch, row)` plus each of `runs`, in `a`
    seen as flat. `b` is a sequence of panels, each of `len(runs) * depth` lines of the tile's width; those of a batch
    start at number `first_panel(batch)`.
    """

    tile: RegisterTile
    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    runs: Sequence[Dim] = (0,)
    a: TensorNode
    b: TensorNode
    c: TensorNode
    row_start: Callable[[Expr, Expr], Dim]
    first_panel: Callable[[Expr], Dim]
    place: Callable[[Expr, Expr, Expr], Sequence[Dim]]


def _maximum(a: Dim, b: Dim) -> Dim:
    return as_dim(primitives.max(a, b))


def _minimum(a: Dim, b: Dim) -> Dim:
    return as_dim(primitives.min(a, b))


@frozen
class _Slices:
    """The depth in `count` slices: each run is cut into `parts`, or else `group` whole runs go together."""

    runs: int
    depth: Dim
    parts: Dim
    group: int

    @staticmethod
    def of(product: Product, target: Target) -> "_Slices":
        # The slice in use and the one being prefetched share the cache with the rows.
        lines = max(1, target.caches[1] // 4 // (product.tile.width * f32.nbytes))
        runs, depth = len(product.runs), product.depth
        fitting = max(1, lines // max(1, depth)) if isinstance(depth, int) else 1
        return _Slices(runs, depth, _maximum(ceil_div(depth, lines), 1), -(-runs // -(-runs // fitting)))

    @property
    def count(self) -> Dim:
        return as_dim(ceil_div(self.runs, self.group) * self.parts)

    def extent(self, number: Expr) -> tuple[Any, Any, Any, Any]:
        """(first run, runs, first element of each, elements of each)"""
        run, part = number // self.parts * self.group, number % self.parts
        start = part * self.depth // self.parts
        return run, _minimum(self.group, self.runs - run), start, (part + 1) * self.depth // self.parts - start


def _share(batches: Dim, tiles: Dim, panels: Dim) -> tuple[Expr, Dim]:
    """Whether threads split the rows or else the panels, and the number of blocks of rows.

    A thread that keeps its rows finds them in its own cache in the next kernel, but must stream all of `b`. That
    takes enough tiles to hide behind. Either way the blocks are as few as the threads can share evenly.
    """
    by_rows = batches * tiles >= THREADS * _TILES_TO_HIDE_A_PANEL
    fewest = ceil_div(tiles, _TILES_PER_BLOCK)
    items = batches * fewest * panels
    enough = select(by_rows, batches >= THREADS, (items % THREADS == 0) | (items >= _PLENTY * THREADS))
    return by_rows, as_dim(select(enough, fewest, _minimum(tiles, ceil_div(fewest, THREADS) * THREADS)))


def _heights(rows: Dim, tile: RegisterTile) -> list[int]:
    """The heights that tiles can have."""
    if not isinstance(rows, int):
        return list(range(tile.rows, 0, -1))
    tiles = max(1, -(-rows // tile.rows))
    return sorted({max(1, rows // tiles), max(1, -(-rows // tiles))}, reverse=True)


@inline
def _multiply(height: Expr, heights: list[int], tile: RegisterTile, arguments: tuple[Any, ...]) -> None:
    if len(heights) == 1 or height == heights[0]:
        microkernel(heights[0], tile)(*arguments)
    else:
        _multiply(height, heights[1:], tile, arguments)


@inline
def _flat_view(tensor: TensorNode) -> TensorNode:
    return as_tensor_pointer(~tensor[[0] * tensor.ndim], f32, [volume(tensor.shape)])


def tiled_product(product: Product, target: Target) -> Script:
    tile, rows, columns = product.tile, product.rows, product.columns
    width, slices = tile.width, _Slices.of(product, target)
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, width)
    lines = len(product.runs) * product.depth
    whole_panels = isinstance(columns, int) and columns % width == 0
    # Partial sums wait for the next slice. With only one slice, a single tile of them is enough.
    waiting = 1 if slices.count == 1 else _TILES_PER_BLOCK

    @script
    def kernel() -> None:
        a, b = _flat_view(product.a), _flat_view(product.b)
        runs = register_tensor(i64, [len(product.runs)])
        for number, offset in enumerate(product.runs):
            runs[number] = offset
        by_rows, blocks = _share(product.batches, tiles, panels)

        for batch, item in grid(product.batches, blocks * panels, attrs="pp"):
            block = item // panels if by_rows else item % blocks
            panel = item % panels if by_rows else item // blocks
            first_tile = block * tiles // blocks
            block_tiles = (block + 1) * tiles // blocks - first_tile
            pace = min(_LINE, ceil_div(width, block_tiles))
            sums = register_tensor(f32, [waiting, tile.rows, width])
            starts = register_tensor(i64, [tile.rows])

            for number in grid(slices.count):
                run, count, skip, depth = slices.extent(number)
                line = (product.first_panel(batch) + panel) * lines + run * product.depth + skip
                for t in range(block_tiles):
                    first = (first_tile + t) * rows // tiles
                    height = (first_tile + t + 1) * rows // tiles - first
                    for i in range(height):
                        starts[i] = product.row_start(batch, first + i) + skip
                    slot = t if waiting > 1 else 0
                    ahead = ~b[line * width + count * depth * (width + t * pace)]
                    operands = a, starts, ~runs[run], count, depth, ~b[line * width]
                    _multiply(
                        height, _heights(rows, tile), tile, (*operands, ~sums[slot, 0, 0], number > 0, ahead, pace)
                    )

                    if number == slices.count - 1:
                        used = width if whole_panels else min(width, columns - panel * width)
                        for i, j in grid(height, used, attrs=".v"):
                            product.c[product.place(batch, first + i, panel * width + j)] = sums[slot, i, j]

    return kernel
