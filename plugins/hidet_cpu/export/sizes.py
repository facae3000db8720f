"""A plan's size expressions, as one C function of the input shapes."""

from hidet_core import THREADS, Plan, UnsupportedError
from hidet_core.ir import Call, Const, Dim, Expr, as_expr, cast, int64, walk
from hidet_lang.ir import Scalars, braced

_C = Scalars()
_MAY_WRAP = ("add", "sub", "mul")


class Sizes:
    """Ask for the `position` of each size that is wanted, and then for the `function` that stores them all."""

    def __init__(self, plan: Plan) -> None:
        self._names: dict[Expr, str] = {THREADS: "threads"}
        self._lines: list[str] = []
        self.positions: dict[Expr, int] = {}
        for solution in plan.signature.solutions:
            given = f"inputs[{solution.input}].shape[{solution.axis}]"
            rest = f"CHECKED(sub, {given}, {self._name(solution.offset)})"
            self._define(solution.symbol, f"hidet_floordiv_int({rest}, {solution.scale})")
            self._lines.append("if ({0} < 0) {0} = 0;".format(self._names[solution.symbol]))

    def position(self, size: Dim) -> int:
        if (expr := cast(as_expr(size), int64)) not in self.positions:
            name = self._name(expr)
            self._lines.append(f"values[{len(self.positions)}] = {name};")
            self.positions[expr] = len(self.positions)
        return self.positions[expr]

    def function(self) -> str:
        head = "static bool evaluate(const hidet_tensor *inputs, int64_t threads, int64_t *values)"
        return "\n".join(braced(head, ["bool wrapped = false;", *self._lines, "return wrapped;"]))

    def _define(self, node: Expr, text: str) -> None:
        self._names[node] = f"v{len(self._names)}"
        self._lines.append(f"{_C.value_type(node.dtype)} {self._names[node]} = {text};")

    def _name(self, expr: Expr) -> str:
        for node in walk(expr):
            if isinstance(node, Const):
                self._names[node] = _C.constant(node)
            elif node not in self._names:
                self._define(node, self._spell(node))
        return self._names[expr]

    def _spell(self, node: Expr) -> str:
        if not isinstance(node, Call) or node.op == "fail":
            raise UnsupportedError(f"the size {node} does not follow from the input shapes, so it cannot be exported")
        args, operand = [self._names[arg] for arg in node.args], node.args[0].dtype
        if node.op in _MAY_WRAP and operand is int64:
            return f"CHECKED({node.op}, {args[0]}, {args[1]})"
        if node.op in ("select", "cond"):
            return "{} ? {} : {}".format(*args)
        if node.op in ("cast", "data"):
            return _C.conversion(operand, node.dtype, args[0])
        return _C.operation(node.op, operand, node.dtype, args)
