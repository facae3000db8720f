"""The description of a GEMM, to which matmul and convolution both reduce. `blocking` and `gemv` schedule it."""

from collections.abc import Callable, Sequence

from attrs import frozen

from hidet_core import TensorNode
from hidet_core.ir import Dim, Expr, volume
from hidet_cpu_schedules.encoding import FLOAT32, Encoding
from hidet_cpu_schedules.microkernel import RegisterTile
from hidet_lang import as_tensor_pointer, inline

LINE = 16  # floats in a cache line


@frozen(kw_only=True)
class Gemm:
    """`c[place(batch, row, column)]` is a row of `a` times a column of `b`, for each of `batches`.

    A row is made of contiguous runs, such as the lines of a convolution's window. They start at `row_start(batch, row)`
    plus each of `runs`, in `a` seen as flat, and each takes `k` steps of the micro-kernel. If the encoding has groups,
    each is a run, and has its `scales`.

    A batch's matrix starts at `b_start(batch)`. It is prepacked as panels, unless it has `strides` along K and N.
    An unpacked matrix is `interleaved` if it holds the first element of each run, then the second, as OIHW does.
    """

    tile: RegisterTile
    encoding: Encoding = FLOAT32
    batches: Dim
    m: Dim
    n: Dim
    k: Dim
    runs: Sequence[Dim] = (0,)
    a: TensorNode
    b: TensorNode
    c: TensorNode
    scales: TensorNode | None = None
    strides: Sequence[Dim] = ()
    interleaved: bool = False
    row_start: Callable[[Expr, Expr], Dim]
    b_start: Callable[[Expr], Dim]
    place: Callable[[Expr, Expr, Expr], Sequence[Dim]]

    @property
    def is_k_major(self) -> bool:
        """Whether `b` is unpacked with contiguous columns, as the [N, K] weight of a linear layer is."""
        return bool(self.strides and self.strides[0] == 1)


@inline
def flat_view(tensor: TensorNode) -> TensorNode:
    return as_tensor_pointer(~tensor[[0] * tensor.ndim], tensor.dtype, [volume(tensor.shape)])
