"""A resolve rule. It can change a result at the edges of the floating-point range, which is why it is not bundled."""

import hidet_ops as ops
from hidet_core import Operator, ResolveRule, Tensor, hookimpl, known_values
from hidet_core.ir import Const
from hidet_ops.arithmetic import PowOp

HIDET_INTERFACE = 2


class ThreeHalvesPower(ResolveRule):
    """pow(x, 1.5) -> x * sqrt(x). For any other power, None passes the operator on to the next rule."""

    def resolve(self, op: PowOp) -> list[Tensor] | None:
        (x, exponent), (y,) = op.inputs, op.outputs
        match known_values(exponent):
            case (Const(1.5),) if (x.shape, x.dtype) == (y.shape, y.dtype):
                return [x * ops.sqrt(x)]
        return None


@hookimpl
def register_resolve_rule() -> list[tuple[type[Operator], ResolveRule]]:
    return [(PowOp, ThreeHalvesPower())]
