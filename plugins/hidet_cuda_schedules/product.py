"""Matmul and convolution are both batches of matrix products, whose operands are read through functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import Factory, frozen

from hidet_core import DataType, Operator, Target, Task, TensorNode
from hidet_core.ir import Dim, Expr, bfloat16, float16, float32


@frozen(kw_only=True)
class Product:
    """`c[place(batch, row, column)]` is the sum over k of `a(batch, row, k) * b(batch, column, k)`.

    Memory runs along k for `a`; for `b` too if it is `transposed`, and otherwise along the columns. `a` has
    the type `dtype`, to which the tiled kernels convert `b`. In memory `b` is `b_stored`, which may be narrower.
    Zeros make it `b_depth` deep, so that it can be copied in whole chunks.
    """

    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    a: Callable[[Any, Any, Any], Expr]
    b: Callable[[Any, Any, Any], Expr]
    transposed: bool
    c: TensorNode
    place: Callable[[Any, Any, Any], Sequence[Dim]]
    dtype: DataType = Factory(lambda self: self.c.dtype, takes_self=True)
    b_stored: DataType = Factory(lambda self: self.dtype, takes_self=True)
    b_depth: Dim = Factory(lambda self: self.depth, takes_self=True)

    def kept(self, parts: int) -> DataType:
        """The type in which a block's sums leave its registers."""
        return self.c.dtype if parts == 1 else float32


@frozen
class Settings:
    """What `set_mma` and `set_parallel_k` come to for one product. With `parts` None, the schedule chooses."""

    tensor_cores: bool
    parts: int | None
    search: bool

    @staticmethod
    def of(dtype: DataType, configs: Mapping[str, Any]) -> "Settings":
        parallel_k = configs.get("parallel_k", "default")
        parts = {"disabled": 1, "default": None, "search": None}.get(parallel_k, parallel_k)
        return Settings(uses_tensor_cores(dtype, configs), parts, parallel_k == "search")


class ProductTask(Task):
    """`attrs` has its `settings`, and the inputs whose prologues are `free`."""

    product: Product


def has_ampere_instructions(target: Target) -> bool:
    """cp.async, and the shapes of mma.sync that we use."""
    return int(target.arch.removeprefix("sm_")) >= 80


def uses_tensor_cores(dtype: DataType, configs: Mapping[str, Any]) -> bool:
    asked = configs.get("mma")
    return bool(asked == "mma") if asked else dtype.nbytes == 2 and has_ampere_instructions(configs["target"])


def is_tiled(op: Operator) -> bool:
    """Whether this product's type is one that the tiled kernels have. Operands of other types are converted."""
    return op.outputs[0].dtype in (float16, bfloat16, float32)
