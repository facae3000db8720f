"""Operators that move elements without computing on them."""

from hidet_ops.transform.extend import ConcatOp, PadOp, concat, pad
from hidet_ops.transform.rearrange import (
    BarrierOp, BroadcastOp, CastOp, ReshapeOp, TileOp, TransposeOp, barrier, broadcast, cast, flatten, reshape, squeeze,
    tile, transpose, unsqueeze,
)
from hidet_ops.transform.slicing import (
    GatherElementsOp, PickOp, StridedSliceOp, TakeOp, TrilOp, TriuOp, gather_elements, split, strided_slice, take, tril, triu,
)
from hidet_ops.transform.subscript import getitem

__all__ = ["ConcatOp", "PadOp", "concat", "pad", "BarrierOp", "BroadcastOp", "CastOp", "ReshapeOp", "TileOp", "TransposeOp",
"barrier", "broadcast", "cast", "flatten", "reshape", "squeeze", "tile", "transpose", "unsqueeze", "GatherElementsOp", "PickOp",
"StridedSliceOp", "TakeOp", "TrilOp", "TriuOp", "gather_elements", "split", "strided_slice", "take", "tril", "triu", "getitem"]
