"""What a script declares: its own attributes, and memory."""

from collections.abc import Sequence
from typing import Any, overload

from hidet_core import DataType, HidetValueError, data_type, suggest
from hidet_core.ir import Dim, DTypeLike, as_shape
from hidet_lang.builder import current
from hidet_lang.launch import LaunchAttributes
from hidet_lang.layout import DataLayout
from hidet_lang.statements import Allocate, Buffer
from hidet_lang.tensors import start_of, tensor, tensor_pointer

_KINDS = ("public", "cpu_kernel", "cpu_internal", "cuda_kernel", "cuda_internal")


class _Attributes:
    """`attrs.func_kind = "cpu_internal"` makes a function that kernels call. The other kinds are kernels."""

    __slots__ = ()
    cuda = LaunchAttributes()

    @property
    def func_kind(self) -> str:
        return current().kind

    @func_kind.setter
    def func_kind(self, kind: str) -> None:
        if kind not in _KINDS:
            raise HidetValueError(f"unknown func_kind {kind!r}; {suggest(str(kind), _KINDS)}")
        current().kind = kind


attrs = _Attributes()


def register_tensor(dtype: DTypeLike, shape: Sequence[Dim] | None = None, layout: DataLayout | None = None) -> Any:
    """An uninitialised array of fixed size: in registers if its indices are constants, otherwise on the stack."""
    return tensor("register", dtype, shape, layout)


def shared_tensor(dtype: DTypeLike, shape: Sequence[Dim] | None = None, layout: DataLayout | None = None) -> Any:
    """An uninitialised array of fixed size that the threads of a CUDA block share."""
    return tensor("shared", dtype, shape, layout)


def workspace(dtype: DTypeLike, shape: Sequence[Dim]) -> Buffer:
    """Uninitialised memory of any size, from the graph's workspace. Inside a parallel loop each thread has its own."""
    buffer = Buffer("scratch", data_type(dtype), as_shape(shape), "workspace")
    current().emit(Allocate(buffer))
    return buffer


@overload
def as_tensor_pointer(expr: Any, dtype: DataType | str, shape: Sequence[Dim]) -> Buffer: ...
@overload
def as_tensor_pointer(
    expr: Any, dtype: DataType | str, shape: Sequence[Dim] | None = None, layout: Any = None
) -> Any: ...
def as_tensor_pointer(
    expr: Any, dtype: DataType | str, shape: Sequence[Dim] | None = None, layout: DataLayout | None = None
) -> Any:
    """The memory of a tensor, or at an address such as `~a[i, 0]`, seen as a tensor."""
    return tensor_pointer(dtype, shape, layout, start_of(expr))
