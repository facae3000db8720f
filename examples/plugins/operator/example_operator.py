"""An operator, defined by its mathematics alone: its kernels on every back end, and its fusion, follow from that."""

# ruff: noqa: PLC0415 - every process imports this module, so the frontends are imported only inside their hooks

from typing import Any

from hidet_core import HidetTypeError, Operator, Task, Tensor, compute, hookimpl, input_like
from hidet_core.ir import primitives

HIDET_INTERFACE = 2


class SoftCapOp(Operator):
    """Passes rebuild an operator as `type(op)(*op.inputs, **op.attrs)`."""

    def __init__(self, x: Tensor, limit: float) -> None:
        if not x.dtype.is_float():
            raise HidetTypeError(f"soft_cap takes floats, not {x.dtype}")
        node = input_like(x, "x")
        y = compute("y", node.shape, lambda *indices: limit * primitives.tanh(node[indices] / limit))
        super().__init__([x], {"limit": limit}, Task("soft_cap", [node], [y]))


def soft_cap(x: Tensor, limit: float = 30.0) -> Tensor:
    """`x`, bent smoothly so that it stays within ±`limit`."""
    return SoftCapOp(x, limit).outputs[0]


@hookimpl
def register_onnx_converter() -> list[Any]:
    from hidet_onnx import OnnxConverter

    def convert(node: Any) -> Tensor:
        return soft_cap(node.input(0), node.attribute("limit"))

    return [OnnxConverter("SoftCap", convert, domain="example_operator")]


@hookimpl
def register_torch_converter() -> list[Any]:
    from hidet_torch import TorchConverter

    return [TorchConverter("example_operator.soft_cap", lambda node, x, limit: soft_cap(x, limit))]
