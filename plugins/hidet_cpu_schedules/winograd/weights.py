"""Weights that are not constant, which the kernel transforms in each run, a vector of channels at a time."""

from typing import Any

from hidet_core.ir import Dim, Expr
from hidet_cpu_schedules.panels import pack_columns
from hidet_cpu_schedules.winograd.matrices import TAPS
from hidet_cpu_schedules.winograd.operator import WinogradTask
from hidet_cpu_schedules.winograd.steps import weight_transform
from hidet_lang import grid, inline, register_tensor
from hidet_lang.types import f32


class RawWeights:
    def __init__(self, task: WinogradTask) -> None:
        self.w, self.channels, self.filters = task.inputs[1], task.inputs[0].shape[-1], task.outputs[0].shape[-1]
        self.size, weights = task.attrs["size"], task.attrs["weights"]
        self.view, self.tile = weights.view, weights.tile
        # A filter has one run with every tap of each channel, or else a run of channels for each tap.
        self.runs, self.taps = (1, TAPS**2) if weights.oihw else (TAPS**2, 1)

    def _position(self, f: Dim, run: Dim, channel: Dim) -> Any:
        return self.view.start([0, run * self.channels + channel * self.taps, f])

    @inline
    def pack(self, panel: Expr, channel: Expr) -> Any:
        """[taps, lanes, width], from `channel` on."""
        lanes, width, pack = self.tile.lanes, self.tile.width, pack_columns(self.w.dtype, self.tile, self.taps)
        packed, used = register_tensor(f32, [TAPS**2, lanes, width]), min(width, self.filters - panel * width)
        for run in grid(self.runs):
            pack(
                ~self.w[self._position(panel * width, run, channel)],
                self.view.strides[2],
                used,
                lanes,
                ~packed[run, 0, 0],
            )
        return packed

    @inline
    def transform(self, panel: Expr, channel: Expr, out: Expr, pitch: Dim) -> None:
        weight_transform(self.size, self.tile.lanes, self.tile.width)(self.pack(panel, channel), out, pitch)
