"""Operators that reduce each row and then scale it: softmax, layer norm and RMS norm.

The passes over a row are written once, by the task. A back end has one schedule for them all, which supplies the `Row`.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from hidet_core import Task
from hidet_core.ir import Dim, Expr

__all__ = ["Row", "RowFunction", "RowTask"]

# A function of one element of a row.
RowFunction: TypeAlias = Callable[[Expr], Any]


class Row(Protocol):
    """One row of the input inside a kernel, in the type in which it is summed. Each reduction is one pass."""

    length: Dim

    def map(self, function: RowFunction) -> None:
        """From now on, each element is `function` of what it was."""

    def max(self) -> Expr:
        """The largest element."""

    def sums(self, *terms: RowFunction) -> list[Expr]:
        """The sums of one or two functions of the elements."""

    def let(self, value: Expr) -> Expr:
        """`value`, computed once for the row."""

    def store(self, function: RowFunction) -> None:
        """Write `function` of each element to the output."""


class RowTask(Task):
    """A task whose output has the shape of its one input. `row_axes` last axes make a row; 0 if rows are strided."""

    row_axes: int

    def compute_row(self, row: Row) -> None:
        """Emit the passes over one row."""
        raise NotImplementedError
