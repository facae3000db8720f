"""What oneDNN is offered: softmax, and a convolution or a GEMM with bias, residual and activation."""

from functools import partial

from hidet_core import Operator, TensorPattern, op_pattern
from hidet_offload import Composite, Match, PatternTable
from hidet_offload.patterns import Epilogue, check_conv, check_matmul, check_types, epilogues, nhwc
from hidet_onednn.library import load
from hidet_onednn.lowerings import lower_conv, lower_matmul, lower_softmax
from hidet_ops.activation import LogSoftmaxOp, SoftmaxOp
from hidet_ops.conv import ConvOp
from hidet_ops.matmul import MatmulOp

_MOST_AXES = 12
_EPILOGUES = list(epilogues("relu", "relu6", "gelu", "silu", add=True))


def _check_types(match: Match) -> str | None:
    tensors = [*match.inputs, *match.outputs]
    if max(x.ndim for x in tensors) > _MOST_AXES:
        return f"a tensor has more than {_MOST_AXES} axes"
    return check_types(tensors, ["float32"])


def _conv(epilogue: Epilogue) -> Composite:
    def check(match: Match) -> str | None:
        return check_conv(match) or _check_types(match) or epilogue.check(match, 1)

    def layout(match: Match) -> list[tuple[int, ...] | None]:
        order = nhwc(match.outputs[0])
        return [order, None, *[None] * epilogue.bias, *[order] * epilogue.add, order]

    name = "_".join(["onednn.conv", *epilogue.parts])
    return Composite(name, epilogue.pattern(ConvOp), check, partial(lower_conv, epilogue), layout)


def _matmul(epilogue: Epilogue) -> Composite:
    def check(match: Match) -> str | None:
        return check_matmul(match) or _check_types(match) or epilogue.check(match, -1)

    name = "_".join(["onednn.matmul", *epilogue.parts])
    return Composite(name, epilogue.pattern(MatmulOp), check, partial(lower_matmul, epilogue))


def _softmax(name: str, kind: type[Operator]) -> Composite:
    pattern = op_pattern(kind, TensorPattern.tensors(1))
    return Composite(f"onednn.{name}", pattern, _check_types, partial(lower_softmax, kind is LogSoftmaxOp))


TABLE = PatternTable(
    "onednn",
    [
        *map(_conv, _EPILOGUES),
        *map(_matmul, _EPILOGUES),
        _softmax("softmax", SoftmaxOp),
        _softmax("log_softmax", LogSoftmaxOp),
    ],
    backend="cpu",
    load=load,
)
