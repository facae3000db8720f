"""The innermost loop of every matrix product: a tile of the result, held in registers.

                    b: one line of a packed panel for each k
                    [ vector | vector | vector | vector ]
a[row 0, k] --x-->  [  sum   |  sum   |  sum   |  sum   ]
a[row 1, k] --x-->  [  sum   |  sum   |  sum   |  sum   ]      Each step broadcasts one element of
   ...                                                         each row, so `a` is read where it
a[row 5, k] --x-->  [  sum   |  sum   |  sum   |  sum   ]      lies and needs no packing.
"""

# mypy: disable-error-code="valid-type"

from collections.abc import Mapping
from functools import cache
from typing import Any

from attrs import frozen

from hidet_core import Target
from hidet_core.ir import Dim, Expr
from hidet_lang import Script, as_tensor_pointer, attrs, fma, inline, prefetch, register_tensor, script, vload, vstore
from hidet_lang.types import boolean, f32, i64

# Each row takes an address register, and x86-64 has few.
_MOST_ROWS = 8
# With fewer rows than this, a panel is read faster than the second-level cache can deliver it.
_FEWEST_ROWS = 6
# What a load costs beside a multiply-add, given that most loads are hidden behind them.
_LOAD_COST = 0.3


@frozen
class RegisterTile:
    """Up to `rows` rows of `vectors` registers, each of `lanes` floats."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def register_tile(target: Target, columns: Dim | None = None) -> RegisterTile:
    """The tile that wastes least on `columns`. Packing follows it, so it cannot depend on the number of rows."""
    spare = target.vector_registers - 1  # one holds the broadcast element
    tiles = [
        RegisterTile(min(_MOST_ROWS, spare // vectors - 1), vectors, target.lanes(f32))
        for vectors in range(max(1, spare // (_FEWEST_ROWS + 1)), 0, -1)
    ]

    def cost(tile: RegisterTile) -> float:
        padded = -(-columns // tile.width) * tile.width if isinstance(columns, int) else 1
        return padded * (1 + _LOAD_COST * (1 / tile.rows + 1 / tile.vectors))

    return min(tiles, key=cost)


@cache
def microkernel(height: int, tile: RegisterTile, *, vectors: int = 0, pitch: int = 0) -> Script:
    """`out[height, width]`, or what is there if `resume`, plus a product over `count` runs of `depth` elements.

    Run `r` of row `i` starts at `a[rows[i] + runs[r]]`. Meanwhile, `ahead` is prefetched at `pace` floats a step.
    If they are given, it computes only the first `vectors` of the tile, and the rows of `out` are `pitch` apart.
    """
    lanes, width, pitch = tile.lanes, tile.width, pitch or tile.width
    columns = list(range(vectors or tile.vectors))
    places = [(i, j) for i in range(height) for j in columns]

    @script
    def multiply(
        a: ~f32,
        rows: ~i64,
        runs: ~i64,
        count: i64,
        depth: i64,
        b: ~f32,
        out: ~f32,
        resume: boolean,
        ahead: ~f32,
        pace: i64,
    ) -> None:
        attrs.func_kind = "cpu_internal"
        sums = register_tensor(f32.vector(lanes), [height, len(columns)])
        if resume:
            for i, j in places:
                sums[i, j] = vload(~out[i * pitch + j * lanes], lanes)
        else:
            for i, j in places:
                sums[i, j] = 0.0
        for run in range(count):
            lines = [as_tensor_pointer(~a[rows[i] + runs[run]], f32, [depth]) for i in range(height)]
            for k in range(depth):
                step = run * depth + k
                prefetch(~ahead[step * pace])
                panel = [vload(~b[step * width + j * lanes], lanes) for j in columns]
                for i, line in enumerate(lines):
                    element = line[k]
                    for j in columns:
                        sums[i, j] = fma(element, panel[j], sums[i, j])
        for i, j in places:
            vstore(~out[i * pitch + j * lanes], sums[i, j])

    return multiply


def tile_heights(rows: Dim, most: int) -> list[int]:
    """The heights that tiles of at most `most` rows can have, when `rows` are dealt evenly among the fewest."""
    if not isinstance(rows, int):
        return list(range(most, 0, -1))
    tiles = max(1, -(-rows // most))
    return sorted({max(1, rows // tiles), max(1, -(-rows // tiles))}, reverse=True)


@inline
def multiply_tile(height: Expr, kernels: Mapping[int, Script], *arguments: Any) -> None:
    """Call the one of `kernels` that is for this `height`."""
    tallest = max(kernels)
    if len(kernels) == 1 or height == tallest:
        kernels[tallest](*arguments)
    else:
        multiply_tile(height, {rows: kernel for rows, kernel in kernels.items() if rows < tallest}, *arguments)
