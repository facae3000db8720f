"""The kernel. Its tiles are the rows of the products, and are taken a block at a time.

    spread the block's tiles over the positions                    inputs   [positions, tiles, channels]
    for each panel of filters:
        for each position: micro-kernels, prefetching the next     products [positions, tiles, width]
        for each tile: gather its outputs, and store them

Where there are tiles enough, each thread does all of that for blocks of its own, and nothing leaves its cache. Where
the weights outweigh the tiles, the threads spread all the tiles first, and then share the panels.
"""

from typing import Any

from hidet_core import Schedule, Target, TensorNode
from hidet_core.ir import Dim, Expr, ceil_div, primitives, provable, unravel, volume
from hidet_cpu_schedules.gemm import LINE, flat_view
from hidet_cpu_schedules.microkernel import RegisterTile, microkernel, multiply_tile, tile_heights
from hidet_cpu_schedules.sharing import balanced_blocks, minimum, share
from hidet_cpu_schedules.winograd.operator import WinogradTask
from hidet_cpu_schedules.winograd.steps import direct_tile, input_transform, output_transform
from hidet_lang import Script, cast, grid, inline, register_tensor, script, workspace
from hidet_lang.types import f32, i64
from hidet_ops.geometry import Geometry, fixed

# So many register tiles keep the multipliers busy while the next position's weights arrive.
_TILES_TO_HIDE_WEIGHTS = 4


def _odd_lines(floats: Dim) -> Any:
    """At least `floats`, as a pitch that spreads the positions over all the sets of a cache."""
    return ceil_div(floats, 2 * LINE) * 2 * LINE + LINE


def _implement(task: WinogradTask, target: Target, fused: bool | None = None, block: int | None = None) -> Script:
    """A block has up to `block` register tiles. If `fused`, a thread spreads the blocks that it multiplies."""
    (x, w, *_), (y,), size, lanes = task.inputs, task.outputs, task.attrs["size"], target.lanes(f32)
    geometry: Geometry = task.attrs["geometry"]
    tile: RegisterTile = task.attrs["tile"]
    (panels, positions, channels, width), (batch, height, breadth, filters) = fixed(w.shape), y.shape
    places = [batch, ceil_div(height, size), ceil_div(breadth, size)]
    rows = volume(places)
    tiles = ceil_div(rows, tile.rows)

    if fused is None:
        fused = volume(w.shape) * f32.nbytes <= target.caches[1]
    tile_bytes = positions * tile.rows * (width + channels * fused) * f32.nbytes
    most = block or max(_TILES_TO_HIDE_WEIGHTS, target.caches[1] // 2 // tile_bytes)
    block_rows = minimum(most * tile.rows, rows)
    input_pitch, product_pitch = _odd_lines((block_rows if fused else rows) * channels), _odd_lines(block_rows * width)
    kernels = {each: microkernel(each, tile) for each in tile_heights(rows, tile.rows)}

    def window(image: TensorNode, row: Dim) -> tuple[Any, ...]:
        """The arguments that tell a step where a tile's inputs lie."""
        n, *place = unravel(row, places)
        top, left = geometry.pixel([index * size for index in place], [0, 0])
        line = x.shape[2] * channels
        corner = (n * x.shape[1] + top) * line + left * channels
        return image, corner, line, channels, -top, x.shape[1] - top, -left, x.shape[2] - left

    @inline
    def multiply(inputs: TensorNode, skipped: Dim, products: TensorNode, panel: Expr, first: Expr, count: Expr) -> None:
        """The products of `count` register tiles from `first` on. `inputs` lacks the rows before `skipped`."""
        weights, starts = flat_view(w), register_tensor(i64, [tile.rows])
        for i in range(tile.rows):
            starts[i] = i * channels
        pace, origin = min(LINE, ceil_div(width, count)), first * rows // tiles
        for position, t in grid(positions, count):
            row, tall = share(first + t, tiles, rows)
            matrix = (panel * positions + position) * channels * width
            operands = ~inputs[position, (row - skipped) * channels], starts, starts, 1, channels, ~weights[matrix]
            ahead = ~weights[matrix + channels * (width + t * pace)]
            multiply_tile(tall, kernels, *operands, ~products[position, (row - origin) * width], False, ahead, pace)

    @inline
    def finish(image: TensorNode, products: Expr, panel: Expr, row: Expr) -> None:
        outputs = register_tensor(f32, [size * size + 1, width])
        output_transform(size, lanes, width)(products, product_pitch, outputs)
        total = cast(0, f32)
        for j in grid(lanes, attrs="v"):
            total += outputs[size * size, j]
        if not primitives.isfinite(total):
            direct_tile(size, lanes, width)(*window(image, row), ~w[panel, 0, 0, 0], outputs)
        n, down, across = unravel(row, places)
        extents = [
            step if provable(whole % step == 0) else minimum(step, whole - index * step)
            for index, step, whole in ((down, size, height), (across, size, breadth), (panel, width, filters))
        ]
        for i, j, f in grid(extents, attrs="..v"):
            y[n, down * size + i, across * size + j, panel * width + f] = outputs[i * size + j, f]

    @script
    def winograd() -> None:
        image, spread = flat_view(x), input_transform(size, lanes)
        shared = None if fused else workspace(f32, [positions, input_pitch])
        if shared is not None:
            for row in grid(rows, attrs="p"):
                spread(*window(image, row), ~shared[0, row * channels], input_pitch)
        sharers = 1 if fused else panels
        blocks = balanced_blocks(ceil_div(tiles, most), tiles, sharers)
        for part, number in grid(sharers, blocks, attrs="pp"):
            products = workspace(f32, [positions, product_pitch])
            first, count = share(number, blocks, tiles)
            top, bottom = first * rows // tiles, (first + count) * rows // tiles
            inputs = shared or workspace(f32, [positions, input_pitch])
            if fused:
                for row in range(top, bottom):
                    spread(*window(image, row), ~inputs[0, (row - top) * channels], input_pitch)
            for panel in grid(panels // sharers):
                multiply(inputs, top if fused else 0, products, part + panel, first, count)
                for row in range(top, bottom):
                    finish(image, ~products[0, (row - top) * width], part + panel, row)

    return winograd


def _candidates(task: WinogradTask, target: Target, space: int) -> list[dict[str, Any]]:
    blocks = (2, 4, 8) if space == 1 else (1, 2, 3, 4, 6, 8, 12, 16)
    return [{"fused": fused, "block": block} for fused in (False, True) for block in blocks]


SCHEDULE = Schedule("winograd", "cpu", _implement, task=WinogradTask, candidates=_candidates)
