"""Size expressions as C statements, which set the flag `wrapped` if a value overflows."""

from collections.abc import Mapping

from hidet_core import THREADS, UnsupportedError
from hidet_core.ir import Call, Const, Dim, Expr, as_expr, cast, int64, walk
from hidet_core.runtime import Signature
from hidet_lang.ir import Scalars, braced

_C = Scalars()
_MAY_WRAP = ("add", "sub", "mul")


class Statements:
    """Ask for the `name` of each size that is wanted, and then take the `lines`. `given` spells the symbols."""

    def __init__(self, given: Mapping[Expr, str]) -> None:
        self._names = dict(given)
        self.lines: list[str] = []

    def _define(self, node: Expr, text: str) -> None:
        self._names[node] = f"v{len(self._names)}"
        self.lines.append(f"{_C.value_type(node.dtype)} {self._names[node]} = {text};")

    def name(self, expr: Expr) -> str:
        for node in walk(expr):
            if isinstance(node, Const):
                self._names[node] = _C.constant(node)
            elif node not in self._names:
                self._define(node, self._spell(node))
        return self._names[expr]

    def _spell(self, node: Expr) -> str:
        if not isinstance(node, Call) or node.op == "fail":
            raise UnsupportedError(f"the size {node} is not arithmetic on sizes, so it cannot be exported")
        args, operand = [self._names[arg] for arg in node.args], node.args[0].dtype
        if node.op in _MAY_WRAP and operand is int64:
            return f"CHECKED({node.op}, {args[0]}, {args[1]})"
        if node.op in ("select", "cond"):
            return "{} ? {} : {}".format(*args)
        if node.op in ("cast", "data"):
            return _C.conversion(operand, node.dtype, args[0])
        return _C.operation(node.op, operand, node.dtype, args)


class EntrySizes(Statements):
    """Those that follow from the input shapes. Ask for the `position` of each, and then for the `function`."""

    def __init__(self, signature: Signature) -> None:
        super().__init__({THREADS: "threads"})
        self.positions: dict[Expr, int] = {}
        for solution in signature.solutions:
            given = f"inputs[{solution.input}].shape[{solution.axis}]"
            rest = f"CHECKED(sub, {given}, {self.name(solution.offset)})"
            self._define(solution.symbol, f"hidet_floordiv_int({rest}, {solution.scale})")
            self.lines.append("if ({0} < 0) {0} = 0;".format(self._names[solution.symbol]))

    def position(self, size: Dim) -> int:
        if (expr := cast(as_expr(size), int64)) not in self.positions:
            name = self.name(expr)
            self.lines.append(f"values[{len(self.positions)}] = {name};")
            self.positions[expr] = len(self.positions)
        return self.positions[expr]

    def function(self) -> str:
        head = "static bool evaluate(const hidet_tensor *inputs, int64_t threads, int64_t *values)"
        return "\n".join(braced(head, ["bool wrapped = false;", *self.lines, "return wrapped;"]))
