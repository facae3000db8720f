"""Tensors under any layout, and the declarations that take one."""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from hidet_core import DataType, HidetTypeError, HidetValueError, TensorNode, data_type, suggest
from hidet_core.ir import Dim, DTypeLike, Expr, Load, Shape, TensorType, as_shape, cast, int64
from hidet_lang.builder import current
from hidet_lang.intrinsics import address, addressed
from hidet_lang.layout import DataLayout
from hidet_lang.statements import UNBOUNDED, Allocate, Bind, Buffer

# The scope of the buffer behind each that a script may name. A back end refuses those that its device lacks.
_SCOPES: dict[str, Any] = {"default": "local", "register": "local", "shared": "shared", "workspace": "workspace"}


@frozen(eq=False, repr=False)
class Flat(Buffer):
    """A parameter that is seen through a layout. Any tensor with that many elements can stand for it."""


@frozen(eq=False)
class LaidOut:
    """A flat buffer that is indexed through a layout. Nothing after the translator knows of it."""

    buffer: Buffer
    layout: DataLayout

    __iter__ = None  # or Python would iterate by indexing, without end

    @property
    def dtype(self) -> DataType:
        return self.buffer.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def __getitem__(self, key: Any) -> Load:
        return self.buffer[self.layout(*(key if isinstance(key, tuple | list) else (key,)))]


def start_of(memory: Any) -> Expr:
    """The address of a tensor's first element; or `memory` itself, if it is an address."""
    node = memory.buffer if isinstance(memory, LaidOut) else memory
    return address(node[[0] * node.ndim] if isinstance(node, TensorNode) else addressed(node))


def layout_of(kind: TensorType) -> DataLayout | None:
    """The layout in a type such as `f32[column_major(4, 4)]`."""
    match kind.shape:
        case (DataLayout() as layout,):
            return layout
    return None


def _check_layout(shape: Sequence[Dim] | None, layout: DataLayout) -> None:
    if not isinstance(layout, DataLayout):
        raise HidetTypeError(f"a layout must come from hidet.lang.layout, and {layout!r} does not")
    if shape is not None and as_shape(shape) != layout.shape:
        raise HidetValueError(f"the shape {list(shape)} is not that of the layout, {list(layout.shape)}")


def arranged(make: Callable[[Sequence[Dim]], Buffer], shape: Sequence[Dim] | None, layout: DataLayout | None) -> Any:
    """A tensor of this shape or layout, in the memory that `make` gives for a row-major shape."""
    if layout is not None:
        _check_layout(shape, layout)
        return LaidOut(make([layout.size]), layout)
    if shape is None:
        raise HidetValueError("a tensor needs a shape or a layout")
    return make(shape)


def tensor(scope: str, dtype: DTypeLike, shape: Sequence[Dim] | None = None, layout: DataLayout | None = None) -> Any:
    """An uninitialised tensor in "register" (or "default"), "workspace" or, on a GPU, "shared" memory."""
    if scope not in _SCOPES:
        raise HidetValueError(f"unknown scope {scope!r}; {suggest(str(scope), _SCOPES)}")
    if scope == "shared" and current().kind.partition("_")[0] in ("public", "cpu"):
        raise HidetValueError(f"a {current().kind} function has no shared memory")

    def allocate(sizes: Sequence[Dim]) -> Buffer:
        current().emit(Allocate(buffer := Buffer(_SCOPES[scope], data_type(dtype), as_shape(sizes), _SCOPES[scope])))
        return buffer

    return arranged(allocate, shape, layout)


def view(kind: TensorType, memory: Any) -> Any:
    """A tensor, or the memory at an address, seen as one of this type."""
    start, layout = start_of(memory), layout_of(kind)

    def bind(shape: Sequence[Dim]) -> Buffer:
        sizes = as_shape(current().snapshot(cast(size, int64)) for size in as_shape(shape))
        current().emit(Bind(buffer := Buffer("view", kind.dtype, sizes, "view"), start))
        return buffer

    return arranged(bind, None if layout else (UNBOUNDED,) if kind.shape is None else kind.shape, layout)


def tensor_pointer(
    dtype: DTypeLike, shape: Sequence[Dim] | None = None, layout: DataLayout | None = None, init: Any = None
) -> Any:
    """The memory at `init`, seen as a tensor.

    Without `init` it is a type: that of a parameter, or of a name that is given an address by a later assignment.
    """
    if layout is not None:
        _check_layout(shape, layout)
    kind = TensorType(data_type(dtype), (layout,) if layout else None if shape is None else tuple(shape))
    return kind if init is None else view(kind, init)
