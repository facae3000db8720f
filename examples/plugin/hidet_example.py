"""A plugin with two rules. Where hidet-core is installed, `pip install ./examples/plugin` puts them to work.

Both can change a result at the edges of the floating-point range, which is why they are not bundled.
"""

import hidet_ops as ops
from hidet_core import (
    MatchDict,
    Operator,
    ResolveRule,
    SubgraphRewriteRule,
    Tensor,
    TensorPattern,
    hookimpl,
    known_values,
    op_pattern,
)
from hidet_core.ir import Const
from hidet_ops.arithmetic import ExpOp, PowOp


class MergeExponentials(SubgraphRewriteRule):
    """exp(a) * exp(b) -> exp(a + b). The engine leaves a match alone if either factor is needed elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self.a, self.b = TensorPattern.tensors(2)
        self.product = op_pattern(ExpOp, [self.a]) * op_pattern(ExpOp, [self.b])

    def source(self) -> list[TensorPattern]:
        return [self.product]

    def target(self, matched: MatchDict) -> list[Tensor] | None:
        a, b = matched[self.a], matched[self.b]
        return [ops.exp(a + b)] if a.dtype is b.dtype is matched[self.product].dtype else None


class ThreeHalvesPower(ResolveRule):
    """pow(x, 1.5) -> x * sqrt(x). For any other power, None passes the operator on to the next rule."""

    def resolve(self, op: PowOp) -> list[Tensor] | None:
        (x, exponent), (y,) = op.inputs, op.outputs
        match known_values(exponent):
            case (Const(1.5),) if (x.shape, x.dtype) == (y.shape, y.dtype):
                return [x * ops.sqrt(x)]
        return None


@hookimpl
def register_rewrite_rule() -> list[SubgraphRewriteRule]:
    return [MergeExponentials()]


@hookimpl
def register_resolve_rule() -> list[tuple[type[Operator], ResolveRule]]:
    return [(PowOp, ThreeHalvesPower())]
