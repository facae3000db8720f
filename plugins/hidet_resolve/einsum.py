"""Einsum as a chain of matmuls, from left to right. For each pair, every label falls into one of four groups:

    left  [batch, rows, k]            batch     in both, and needed later
    right [batch, k, columns]         k         in both, and not needed later
       -> [batch, rows, columns]      rows, columns     in only one

A label that is in only one and is not needed later has been summed out beforehand.
"""

from collections.abc import Collection, Sequence

from attrs import frozen

import hidet_ops as ops
from hidet_core import ResolveRule, Tensor
from hidet_core.ir import Dim, accumulator_type, volume
from hidet_ops.einsum import EinsumOp


@frozen
class _Labelled:
    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def keeping(self, needed: Collection[str]) -> "_Labelled":
        """Summed over the labels that are not `needed`."""
        unneeded = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Labelled(ops.sum(self.tensor, unneeded), kept) if unneeded else self

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        moved = self.tensor if order == sorted(order) else ops.transpose(self.tensor, order)
        return ops.reshape(moved, [volume(self.sizes(group)) for group in groups])


def _contract(left: _Labelled, right: _Labelled, needed: Collection[str]) -> _Labelled:
    left, right = left.keeping({*needed, *right.labels}), right.keeping({*needed, *left.labels})
    shared = [label for label in left.labels if label in right.labels]
    batch, k = ([label for label in shared if (label in needed) == kept] for kept in (True, False))
    rows, columns = ([label for label in side.labels if label not in shared] for side in (left, right))
    outer = [[label] for label in batch]
    a, b = left.grouped(*outer, rows, k), right.grouped(*outer, k, columns)
    product = a @ b if k else a * b
    return _Labelled(ops.reshape(product, left.sizes(batch + rows) + right.sizes(columns)), batch + rows + columns)


class ResolveEinsum(ResolveRule):
    """An equation that reads a diagonal is left to its own definition."""

    def resolve(self, op: EinsumOp) -> list[Tensor] | None:
        if any(len(set(term)) < len(term) for term in op.terms):
            return None
        dtype = op.outputs[0].dtype
        # 16-bit operands stay narrow only if one matmul does all the work, so that nothing is rounded twice.
        one_step = len(op.terms) == 2 and set(op.terms[0]) ^ set(op.terms[1]) <= set(op.result)
        operands = []
        for x, term in zip(op.inputs, op.terms, strict=True):
            # An axis that broadcasts is dropped: the operand does not depend on that label.
            labels = [label for label, size in zip(term, x.shape, strict=True) if size != 1 or op.sizes[label] == 1]
            typed = x.astype(dtype if one_step else accumulator_type(dtype))
            operands.append(_Labelled(ops.reshape(typed, [op.sizes[label] for label in labels]), labels))
        total, *rest = operands
        while rest:
            following = rest.pop(0)
            total = _contract(total, following, {*op.result, *(label for later in rest for label in later.labels)})
        return [total.keeping(op.result).grouped(*([label] for label in op.result)).astype(dtype)]
