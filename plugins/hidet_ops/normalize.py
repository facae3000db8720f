"""Normalisation, without the affine part: a multiply and an add that follow are fused into the same kernel."""

from hidet_core import Guards, HidetValueError, Operator, Task, Tensor, TensorNode, compute, input_like
from hidet_core.ir import Dim, Expr, as_dim, cast, primitives, select, volume
from hidet_ops._arguments import axis_of, float_input, integer, real
from hidet_ops._precision import widen
from hidet_ops.create import assume
from hidet_ops.reduce import Reduction
from hidet_ops.transform import reshape

__all__ = [
    "BatchNormInferOp",
    "LayerNormOp",
    "NormalizeTask",
    "batch_norm_infer",
    "group_norm",
    "instance_norm",
    "layer_norm",
]


class NormalizeTask(Task):
    """`(x - mean) / sqrt(variance + attrs["epsilon"])` over the last `attrs["num_last_dims"]` axes."""

    def __init__(self, x: TensorNode, num_last_dims: int, epsilon: float) -> None:
        over = Reduction(x.shape, range(x.ndim - num_last_dims, x.ndim))
        mean, scale = over.moments(x, lambda variance: primitives.rsqrt(variance + epsilon))

        def element(*i: Expr) -> Expr:
            return cast((widen(x[i]) - mean[over.project(i)]) * scale[over.project(i)], x.dtype)

        attributes = {"num_last_dims": num_last_dims, "epsilon": epsilon}
        super().__init__("layer_norm", [x], [compute("y", x.shape, element)], attributes=attributes)

    def mean_and_scale(self, estimate: Expr, error: Expr, squares: Expr) -> tuple[Expr, Expr]:
        """For schedules, the corrected two-pass algorithm. The result is `(x - mean) * scale`.

        `estimate` is a plain mean, `error` the mean of `x - estimate`, and `squares` that of `(x - estimate)^2`. The
        correction removes the rounding errors of the first sum, so constant data gives exactly zero.
        """
        variance = select(error * error < squares, squares - error * error, 0)
        return estimate + error, primitives.rsqrt(variance + self.attrs["epsilon"])


class LayerNormOp(Operator):
    def __init__(self, x: Tensor, num_last_dims: int = 1, epsilon: float = 1e-5) -> None:
        node, count = float_input(x, "layer_norm"), integer(num_last_dims, "num_last_dims")
        if not 1 <= count <= node.ndim:
            raise HidetValueError(f"num_last_dims must be from 1 to {node.ndim} for {x.signature()}, not {count}")
        task = NormalizeTask(node, count, real(epsilon, "epsilon"))
        super().__init__([x], task.attrs, task)


def layer_norm(x: Tensor, num_last_dims: int = 1, epsilon: float = 1e-5) -> Tensor:
    """`x` with mean 0 and variance 1 over its last `num_last_dims` axes."""
    return LayerNormOp(x, num_last_dims, epsilon).outputs[0]


def _channels(x: Tensor, name: str) -> Dim:
    if float_input(x, name).ndim < 2:
        raise HidetValueError(f"{name} needs a tensor of shape [batch, channels, ...], not {list(x.shape)}")
    return x.shape[1]


def _normalize_groups(x: Tensor, groups: Dim, group_channels: Dim, epsilon: float) -> Tensor:
    rows = reshape(x, [x.shape[0], groups, volume([group_channels, *x.shape[2:]])])
    return reshape(layer_norm(rows, 1, epsilon), x.shape)


def group_norm(x: Tensor, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    """Normalise each of `num_groups` runs of channels of each sample, over its channels and positions."""
    channels, groups, guards = _channels(x, "group_norm"), integer(num_groups, "num_groups"), Guards()
    guards.require(groups > 0 and channels % groups == 0, f"{channels} channels must divide into {groups} groups")
    return _normalize_groups(assume(x, guards), groups, as_dim(channels // groups), epsilon)


def instance_norm(x: Tensor, epsilon: float = 1e-5) -> Tensor:
    """Normalise each channel of each sample over its positions."""
    return _normalize_groups(x, _channels(x, "instance_norm"), 1, epsilon)


class BatchNormInferOp(Operator):
    def __init__(self, x: Tensor, mean: Tensor, var: Tensor, epsilon: float = 1e-5, axis: int = 1) -> None:
        node, centre, spread = float_input(x, "batch_norm_infer"), input_like(mean, "mean"), input_like(var, "var")
        axis, epsilon, guards = axis_of(axis, node.ndim), real(epsilon, "epsilon"), Guards()
        for statistic in centre, spread:
            reason = (
                f"batch_norm_infer needs a {statistic.name} of shape {[node.shape[axis]]}, not {list(statistic.shape)}"
            )
            guards.require(statistic.ndim == 1 and statistic.shape[0] == node.shape[axis], reason)

        def element(*i: Expr) -> Expr:
            scale = primitives.rsqrt(widen(spread[i[axis]]) + epsilon)
            return cast((widen(node[i]) - centre[i[axis]]) * scale, node.dtype)

        task = Task("batch_norm", [node, centre, spread], [compute("y", node.shape, element)], guards=guards)
        super().__init__([x, mean, var], {"epsilon": epsilon, "axis": axis}, task)


def batch_norm_infer(
    x: Tensor, running_mean: Tensor, running_var: Tensor, epsilon: float = 1e-5, axis: int = 1
) -> Tensor:
    """`(x - running_mean) / sqrt(running_var + epsilon)`, where the two vectors run along `axis`."""
    return BatchNormInferOp(x, running_mean, running_var, epsilon, axis).outputs[0]
