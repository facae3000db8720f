"""Packing at run time, as a BLAS does it: each thread copies one slice of a panel of B into a buffer of its own.

    B as [N, K]      lanes x lanes blocks are transposed in registers
    B as [K, N]      rows are copied

16-bit weights are widened on the way, so the micro-kernel sees float32.
"""

# mypy: disable-error-code="valid-type"

from functools import cache

from hidet_core import DataType
from hidet_cpu_schedules.microkernel import RegisterTile
from hidet_cpu_schedules.transpose import transposed
from hidet_lang import Script, attrs, cast, grid, register_tensor, script, vload, vstore
from hidet_lang.types import f32, i64


@cache
def pack_columns(dtype: DataType, tile: RegisterTile, taps: int = 1) -> Script:
    """Packs `used` contiguous columns, `stride` apart. The last one fills the rest of the panel.

    A column is [channels, taps], as a filter is in OIHW. The panel is [taps, channels, width], as NHWC needs it.
    """
    lanes, width = tile.lanes, tile.width

    @script
    def pack(b: ~dtype, stride: i64, used: i64, channels: i64, panel: ~f32) -> None:
        attrs.func_kind = "cpu_internal"
        places = register_tensor(i64, [taps * lanes])
        for c, tap in grid(lanes if taps > 1 else 0, taps):
            places[c * taps + tap] = (tap * channels + c) * width
        whole = channels // lanes
        for first in range(0, width, lanes):
            starts = register_tensor(i64, [lanes])
            for j in range(lanes):
                starts[j] = min(first + j, used - 1) * stride
            for block, part in grid(whole, taps):
                columns = [vload(~b[starts[j] + (block * taps + part) * lanes], lanes) for j in range(lanes)]
                for i, row in enumerate(transposed([cast(column, f32) for column in columns])):
                    place = places[part * lanes + i] if taps > 1 else i * width
                    vstore(~panel[block * lanes * width + first + place], row)
            for c, tap, j in grid(channels - whole * lanes, taps, lanes):
                channel = whole * lanes + c
                panel[(tap * channels + channel) * width + first + j] = b[starts[j] + channel * taps + tap]

    return pack


@cache
def pack_rows(dtype: DataType, tile: RegisterTile) -> Script:
    """Packs `used` elements of each of `count` rows, `stride` apart. Zeros fill the rest of the panel."""
    width = tile.width

    @script
    def pack(b: ~dtype, stride: i64, used: i64, count: i64, panel: ~f32) -> None:
        attrs.func_kind = "cpu_internal"
        for k in range(count):
            if used == width:
                for j in list(range(0, width, tile.lanes)):
                    vstore(~panel[k * width + j], vload(~b[k * stride + j], tile.lanes))
            else:
                for j in grid(width, attrs="v"):
                    panel[k * width + j] = b[k * stride + j] if j < used else 0

    return pack
