"""Patterns and checks that most libraries need: a GEMM or a convolution, followed by bias, residual and activation."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product

from attrs import frozen

from hidet_core import Operator, Tensor, TensorPattern, op_pattern
from hidet_core.ir import is_static
from hidet_offload.partitioning import Match
from hidet_ops.activation import GeluOp, Relu6Op, ReluOp, SiluOp
from hidet_ops.arithmetic import AddOp

__all__ = ["Epilogue", "check_conv", "check_matmul", "check_types", "epilogues", "nhwc"]

_ACTIVATIONS: dict[str, type[Operator]] = {"relu": ReluOp, "relu6": Relu6Op, "gelu": GeluOp, "silu": SiluOp}


@frozen
class Epilogue:
    """What follows the main operator, in this order. The operands of `bias` and `add` follow the main operator's."""

    bias: bool = False
    add: bool = False
    activation: str | None = None

    @property
    def parts(self) -> list[str]:
        """The names of those that are present, such as `["bias", "relu"]`."""
        return ["bias"] * self.bias + ["add"] * self.add + ([self.activation] if self.activation else [])

    def pattern(self, main: type[Operator]) -> TensorPattern:
        """The pattern of `main` on two operands, followed by this epilogue."""
        y: TensorPattern = op_pattern(main, TensorPattern.tensors(2))
        if self.bias:
            y = op_pattern(AddOp, [y, TensorPattern.tensor(is_const=True)])
        if self.add:
            y = op_pattern(AddOp, [y, TensorPattern.tensor()])
        return op_pattern(_ACTIVATIONS[self.activation], [y]) if self.activation else y

    def check(self, match: Match, axis: int) -> str | None:
        """The bias must be a vector along the result's `axis`, and the addend must have the result's shape."""
        (y,), bias, addend = match.main.outputs, match.inputs[2:3], match.inputs[-1]
        vector = [size if i == axis % y.ndim else 1 for i, size in enumerate(y.shape)]
        if self.bias and [*[1] * (y.ndim - bias[0].ndim), *bias[0].shape] != vector:
            return f"the constant {bias[0].signature()} is not one number for each channel"
        if self.add and addend.shape != y.shape:
            return f"the addend {addend.signature()} is broadcast, or broadcasts the result"
        return None


def epilogues(*activations: str, add: bool = False) -> Iterator[Epilogue]:
    """Each combination of a bias, a residual `add` if allowed, and one of "relu", "relu6", "gelu" and "silu".

    The longest come first, as a table needs them, and the empty one last.
    """
    for parts in product((True, False), (True, False) if add else (False,), (*activations, None)):
        yield Epilogue(*parts)


def check_types(tensors: Sequence[Tensor], allowed: Collection[str]) -> str | None:
    """The tensors must share one dtype, whose name is `allowed`."""
    found = list(dict.fromkeys(x.dtype.name for x in tensors))
    if len(found) > 1 or found[0] not in allowed:
        return f"its tensors must have one type, of {', '.join(allowed)}; not {' and '.join(found)}"
    return None


def check_conv(match: Match) -> str | None:
    """A convolution must have at most 3 spatial axes, a weight of fixed size, and no negative padding."""
    x, w = match.inputs[:2]
    if x.ndim > 5 or not is_static(w.shape):
        return "it needs at most 3 spatial axes, and a weight of fixed size"
    return "it cannot crop" if min(match.main.attrs["padding"]) < 0 else None


def check_matmul(match: Match) -> str | None:
    """Both operands must be matrices, or batches of them."""
    return "an operand is a vector" if min(x.ndim for x in match.inputs[:2]) < 2 else None


def nhwc(x: Tensor) -> tuple[int, ...]:
    """The order of axes that stores `x` channels-last, for a composite's `layout`."""
    return 0, *range(2, x.ndim), 1
