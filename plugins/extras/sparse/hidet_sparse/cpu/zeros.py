"""The GEMM that skips zeros. After a ReLU about half of the features are zero, and each row is used several times.

    each slice of an input row gets a list of its nonzero channels:   [count | 0 3 4 9 ... ]

    for each pair                     w: a slice of several panels, which stays in L1
        for each listed channel c     [ vector | vector | ... | vector ]
            x[row, c] ----x---->      [  sum   |  sum   | ... |  sum   ]      one row fills the registers

Each multiply-add loads its own weights, so this is slower than the tiles of `convolution.py` on dense features.
"""

# mypy: disable-error-code="valid-type"

from functools import cache
from typing import Any

from hidet_core import Target, TensorNode
from hidet_core.ir import Dim, Expr, as_dim, ceil_div, logical_and, primitives, simplify, uint8
from hidet_lang import (
    Script,
    as_tensor_pointer,
    attrs,
    cast,
    fma,
    grid,
    inline,
    prefetch,
    register_tensor,
    script,
    vload,
    vstore,
)
from hidet_lang.types import f32, i32, i64
from hidet_sparse.operators.features import PANEL

LINE = 16  # floats in a cache line

_EXPONENT = 0x7F800000  # all set only in infinity and NaN
_PAIRS_AHEAD = 3
_WIDE, _NARROW = 6, 4  # panels at once. They add up to any even number from 4.
_SLICE_CHANNELS = 64
# With fewer sums than this, each waits for its own last multiply-add.
_FEWEST_SUMS = 8
# A smaller kernel uses a row too seldom to repay its list.
_SMALLEST_VOLUME = 9
# Near this share of nonzero features, the two GEMMs take the same time.
_SAMPLED_ROWS, _MOST_NONZERO = 128, 0.62


def can_skip(target: Target, w: TensorNode) -> Expr:
    """Whether these packed weights suit the registers."""
    (volume, panels, c_in, _), vectors = w.shape, PANEL // min(target.lanes(f32), PANEL)
    fits = _NARROW * vectors >= _FEWEST_SUMS and _WIDE * vectors < target.vector_registers
    return simplify(logical_and(fits, volume >= _SMALLEST_VOLUME, panels >= _NARROW, panels % 2 == 0, c_in >= LINE))


def slices(c_in: Dim) -> tuple[Dim, Dim]:
    """How many slices a row has, and the channels of each but the last."""
    count = as_dim(primitives.max(ceil_div(c_in, _SLICE_CHANNELS), 1))
    return count, ceil_div(c_in, count)


@inline
def has_many_zeros(x: TensorNode) -> Any:
    """Judged by a sample of the rows."""
    count, c_in = x.shape
    sampled, nonzero = primitives.min(count, _SAMPLED_ROWS), cast(0, i32)
    for i, c in grid(sampled, c_in, attrs=".v"):
        nonzero += cast(x[i * count // sampled, c] != 0, i32)
    return cast(nonzero, f32) < _MOST_NONZERO * cast(sampled * c_in, f32)


@inline
def is_finite(w: TensorNode) -> Any:
    """Zero times an infinite or NaN weight is NaN, so such weights rule out skipping."""
    count = w.shape[0] * w.shape[1] * w.shape[2] * PANEL
    bits, largest = as_tensor_pointer(~w[0, 0, 0, 0], i32, [count]), cast(0, i32)
    for i in grid(count, attrs="v"):
        largest = primitives.max(largest, bits[i] & _EXPONENT)
    return largest != _EXPONENT


@script
def list_nonzero(bits: ~i32, size: i64, entries: ~uint8) -> None:
    attrs.func_kind = "cpu_internal"
    count = cast(0, i64)
    for c in grid(size, attrs="u"):
        entries[1 + count] = c
        count += cast(bits[c] != 0, i64)
    entries[0] = count


@cache
def _multiplier(lanes: int, span: int) -> Script:
    """`sums[panel, targets[i]] += x[sources[i]] @ w[panel]` over one slice, for `count` pairs and `span` panels."""
    columns = [(panel, start) for panel in range(span) for start in range(0, PANEL, lanes)]

    @script
    def multiply_listed(
        x: ~f32,
        lists: ~uint8,
        list_pitch: i64,
        sources: ~i32,
        targets: ~i32,
        count: i64,
        w: ~f32,
        c_in: i64,
        sums: ~f32,
        pitch: i64,
        ahead: i64,
    ) -> None:
        attrs.func_kind = "cpu_internal"
        panels = [as_tensor_pointer(~w[panel * c_in * PANEL], f32, [c_in, PANEL]) for panel in range(span)]
        for i in grid(count):
            later, target = cast(sources[i + _PAIRS_AHEAD], i64), cast(targets[i], i64) * PANEL
            for offset in list(range(0, _SLICE_CHANNELS, LINE)):
                prefetch(~x[later * c_in + offset])
            for offset in [0, _SLICE_CHANNELS // 2]:
                prefetch(~lists[later * list_pitch + offset])
            for panel in list(range(span)):
                prefetch(~sums[panel * pitch + target])
            if i < _SLICE_CHANNELS // 2:
                for panel, line in [(panel, line) for panel in range(span) for line in (0, 1)]:
                    prefetch(~w[ahead + (panel * c_in + 2 * i + line) * PANEL])
            row = as_tensor_pointer(~x[sources[i] * c_in], f32, [c_in])
            entries = as_tensor_pointer(~lists[sources[i] * list_pitch], uint8, [list_pitch])
            totals, listed = register_tensor(f32.vector(lanes), [len(columns)]), cast(entries[0], i64)
            for j in list(range(len(columns))):
                totals[j] = 0
            for entry in grid(listed):
                c = cast(entries[1 + entry], i64)
                element = row[c]
                for j, (panel, start) in enumerate(columns):
                    totals[j] = fma(element, vload(~panels[panel][c, start], lanes), totals[j])
            for j, (panel, start) in enumerate(columns):
                place = ~sums[panel * pitch + target + start]
                vstore(place, vload(place, lanes) + totals[j])

    return multiply_listed


@inline
def multiply_skipping(
    lanes: int, x: TensorNode, lists: TensorNode, pairs: Any, w: TensorNode, k: Expr, sums: TensorNode
) -> None:
    """Add the products of the offset `k`. `pairs` are the addresses of its sources and targets, and their count.

    A few more sources must follow them, to be prefetched.
    """
    (_, panels, c_in, _), done = w.shape, cast(0, i64)
    count, size = slices(c_in)
    while done < panels:
        span = _WIDE if panels - done == _WIDE else _NARROW
        for part in grid(count):
            ahead = (size if part + 1 < count else span * c_in - part * size) * PANEL  # the weights that are next
            rows = ~x[0, part * size], ~lists[0, part, 0], count * (size + 1)
            operands = ~w[k, done, part * size, 0], c_in, ~sums[done, 0, 0], sums.shape[1] * PANEL, ahead
            for each in [_WIDE, _NARROW]:
                if span == each:
                    _multiplier(lanes, each)(*rows, *pairs, *operands)
        done += span
