"""Define a new operator by its mathematics alone. Its shapes, its kernel and its fusion all follow from that.

Run it with `python examples/custom_operator.py`.
"""

import numpy as np

import hidet
from hidet import Operator, Task, Tensor, ops
from hidet.graph.ops.utils import input_like
from hidet.ir.compute import TensorNode, compute, reduce
from hidet.ir.expr import Expr


class SquaredDistancesTask(Task):
    """d[i, j] = the sum over k of (a[i, k] - b[j, k])²"""

    def __init__(self, a: TensorNode, b: TensorNode) -> None:
        (rows, width), (columns, other_width) = a.shape, b.shape
        if width != other_width:
            raise hidet.HidetValueError(f"the points of a have {width} coordinates, and those of b {other_width}")

        def distance(i: Expr, j: Expr) -> Expr:
            return reduce([width], lambda k: (a[i, k] - b[j, k]) * (a[i, k] - b[j, k]), "sum")

        super().__init__("squared_distances", [a, b], [compute("d", [rows, columns], distance)])


class SquaredDistancesOp(Operator):
    """The node of a graph. Passes rebuild it as `type(op)(*op.inputs, **op.attrs)`."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__([a, b], {}, SquaredDistancesTask(input_like(a, "a"), input_like(b, "b")))


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return SquaredDistancesOp(a, b).outputs[0]


print("at once:", squared_distances(hidet.asarray([[0.0, 0.0]]), hidet.asarray([[3.0, 4.0], [1.0, 1.0]])).tolist())

# In a graph, the operators that follow it become part of its kernel.
centres, points = hidet.randn([20, 8]), hidet.symbol(["points", 8])
compiled = hidet.compile(hidet.trace_from(ops.exp(-0.1 * squared_distances(points, centres))))
print("kernels:", len(compiled.kernels))

data = hidet.randn([100, 8])
expected = np.exp(-0.1 * np.square(data.numpy()[:, None] - centres.numpy()).sum(axis=-1))
np.testing.assert_allclose(compiled(data).numpy(), expected, rtol=1e-4)
print("the compiled graph matches NumPy")
