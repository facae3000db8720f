"""Combine the two per-channel factors of a batch norm, as PyTorch's and onnxruntime's kernels do:

    (x - mean) * rsqrt(variance) * gain + bias   ->   (x - mean) * (rsqrt(variance) * gain) + bias

That leaves a subtraction and a fused multiply-add in the epilogue of the convolution before it.

No other constants are folded. Rules cannot read weights, and folding is wrong for some values: an infinite factor in a
GEMM's weights makes NaN of their sum, and a factor spread over `x - mean` rounds away the digits that a large mean
hides.
"""

from hidet_core import Guards, Tensor
from hidet_core.ir import float32, volume
from hidet_ops.arithmetic import RsqrtOp
from hidet_ops.transform import ReshapeOp
from hidet_rewrite.rule import Rule


def _one_factor(y: Tensor, centred: Tensor, scale: Tensor, gain: Tensor) -> Tensor | None:
    root = scale.op.inputs[0] if isinstance(scale.op, ReshapeOp) else scale
    if not isinstance(root.op, RsqrtOp) or any(x.dtype is not float32 for x in (centred, scale, gain)):
        return None
    per_channel = isinstance(scale.size, int) and volume(Guards().broadcast(scale.shape, gain.shape)) == scale.size
    return centred * (scale * gain) if per_channel and centred.shape == y.shape != scale.shape else None


RULES = [Rule("batch norm's gain", lambda centred, scale, gain: centred * scale * gain, _one_factor)]
