"""Packing, which the modules do in every call: parallel over the offsets, in bands of rows that stay in L1."""

from hidet_core import Schedule, Target, Task
from hidet_core.ir import ceil_div
from hidet_lang import Script, grid, script
from hidet_sparse.operators.features import PANEL, PackKernelTask

_BAND = 4


def _pack(task: Task, target: Target) -> Script:
    (w, slots), (y,) = task.inputs, task.outputs
    volume, c_in, columns = w.shape
    whole = columns // PANEL

    @script
    def pack() -> None:
        for k in grid(volume, attrs="p"):
            slot = slots[k]
            for band, panel in grid(ceil_div(c_in, _BAND), whole):
                for i, j in grid(min(_BAND, c_in - band * _BAND), PANEL, attrs=".v"):
                    y[k, panel, band * _BAND + i, j] = w[slot, band * _BAND + i, panel * PANEL + j]
            if columns % PANEL != 0:
                for i, j in grid(c_in, PANEL):
                    y[k, whole, i, j] = w[slot, i, whole * PANEL + j] if whole * PANEL + j < columns else 0

    return pack


SCHEDULE = Schedule("pack_kernel", "cpu", _pack, task=PackKernelTask, prologues=lambda task: [0])
