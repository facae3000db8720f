"""Operators that move elements without computing on them."""

from hidet_ops.transform.extend import ConcatOp, PadOp
from hidet_ops.transform.rearrange import BarrierOp, BroadcastOp, CastOp, ReshapeOp, TileOp, TransposeOp
from hidet_ops.transform.scattering import ScatterOp, ScatterPointsOp, SliceScatterOp
from hidet_ops.transform.slicing import GatherElementsOp, PickOp, StridedSliceOp, TakeOp, TakePointsOp, TrilOp, TriuOp
from hidet_ops.transform.striding import RestrideOp

__all__ = [
    "BarrierOp",
    "BroadcastOp",
    "CastOp",
    "ConcatOp",
    "GatherElementsOp",
    "PadOp",
    "PickOp",
    "ReshapeOp",
    "RestrideOp",
    "ScatterOp",
    "ScatterPointsOp",
    "SliceScatterOp",
    "StridedSliceOp",
    "TakeOp",
    "TakePointsOp",
    "TileOp",
    "TransposeOp",
    "TrilOp",
    "TriuOp",
]
