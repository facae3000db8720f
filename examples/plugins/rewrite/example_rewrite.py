"""A rewrite rule. It can change a result at the edges of the floating-point range, which is why it is not bundled."""

import hidet_ops as ops
from hidet_core import MatchDict, SubgraphRewriteRule, Tensor, TensorPattern, hookimpl, op_pattern
from hidet_ops.arithmetic import ExpOp

HIDET_INTERFACE = 2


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


@hookimpl
def register_rewrite_rule() -> list[SubgraphRewriteRule]:
    return [MergeExponentials()]
