"""The Python side of a script: its syntax tree, and its expressions compiled for evaluation.

Python evaluates a script's expressions itself, and operator overloading makes the IR. Only what cannot be
overloaded (`and`, `or`, `not`, `a if c else b`, `a < b < c`, and `~a[i]` as an address) is turned into calls first.
"""

import ast
import builtins
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable
from functools import cache, reduce
from types import CodeType
from typing import Any

from hidet_core import HidetValueError
from hidet_core.ir import (
    Const,
    Expr,
    Load,
    if_then_else,
    is_arithmetic,
    logical_and,
    logical_not,
    logical_or,
    primitives,
    simplify,
)
from hidet_lang.builder import current
from hidet_lang.intrinsics import address


@cache
def parse(code: CodeType) -> ast.FunctionDef:
    """The function's tree, with the line numbers of its file."""
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        raise HidetValueError(f"the source of {code.co_name} cannot be found; a script must be in a file") from None
    tree = ast.parse(textwrap.dedent("".join(lines))).body[0]
    if not isinstance(tree, ast.FunctionDef):
        raise HidetValueError(f"a script must be written with def, and {code.co_name} is not")
    return ast.increment_lineno(tree, first - 1)


def assigns(statements: Iterable[ast.stmt], name: str) -> bool:
    """Whether any of `statements` gives `name` a new value."""
    return any(name in _assigned(statement) for statement in statements)


@cache
def _assigned(statement: ast.stmt) -> frozenset[str]:
    targets: list[ast.expr] = []
    for node in ast.walk(statement):
        match node:
            case ast.Assign(several):
                targets += several
            case ast.AugAssign(target):
                targets.append(target)
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return frozenset(node.id for node in names if isinstance(node.ctx, ast.Store))


def settled(value: Any) -> Any:
    """A condition as a Python value, if it is known while translating."""
    if isinstance(value, Expr) and isinstance(value := simplify(value), Const):
        return value.value
    return value


def _branch(thunk: Callable[[], Any]) -> Any:
    with current().block() as statements:
        value = thunk()
    if statements:
        raise HidetValueError("a conditional expression cannot run statements on one side; use an if statement")
    return value


def _choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if isinstance(condition := settled(condition), Expr):
        return if_then_else(condition, _branch(then), _branch(otherwise))
    return then() if condition else otherwise()


def _connect(conjunction: bool, left: Any, right: Callable[[], Any]) -> Any:
    if not isinstance(left := settled(left), Expr):
        return right() if bool(left) == conjunction else left
    second = logical_and(_branch(right))
    if is_arithmetic(second):
        return (logical_and if conjunction else logical_or)(left, second)
    return if_then_else(left, second, False) if conjunction else if_then_else(left, True, second)


def _extreme(builtin: Callable[..., Any], primitive: Callable[[Any, Any], Expr]) -> Callable[..., Any]:
    def choose(*args: Any, **options: Any) -> Any:
        values = list(args[0] if len(args) == 1 else args)
        return reduce(primitive, values) if any(isinstance(x, Expr) for x in values) else builtin(values, **options)

    return choose


BUILTINS = vars(builtins) | {
    "min": _extreme(min, primitives.min),
    "max": _extreme(max, primitives.max),
    "<choose>": _choose,
    "<connect>": _connect,
    "<not>": lambda x: logical_not(x) if isinstance(x, Expr) else not x,
    "<address>": lambda x: address(x) if isinstance(x, Load) else ~x,
}


def _helper(name: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(f"<{name}>", ast.Load()), list(args), [])


def _thunk(body: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


class _Overload(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        match self.generic_visit(node):
            case ast.IfExp(test, body, orelse):
                return _helper("choose", test, _thunk(body), _thunk(orelse))
            case ast.BoolOp(op, values):
                return self._connect(isinstance(op, ast.And), values)
            case ast.Compare(left, [_, _, *_] as ops, rights):
                pairs = zip(ops, itertools.pairwise([left, *rights]), strict=True)
                return self._connect(True, [ast.Compare(a, [op], [b]) for op, (a, b) in pairs])
            case ast.UnaryOp(ast.Not(), operand):
                return _helper("not", operand)
            case ast.UnaryOp(ast.Invert(), ast.Subscript() as element):
                return _helper("address", element)
        return node

    @staticmethod
    def _connect(conjunction: bool, values: list[ast.expr]) -> ast.expr:
        return reduce(lambda a, b: _helper("connect", ast.Constant(conjunction), a, _thunk(b)), values)


@cache
def compiled(node: ast.expr) -> CodeType:
    copy = ast.parse(f"({ast.unparse(node)})", mode="eval")
    return compile(ast.fix_missing_locations(_Overload().visit(copy)), "<script>", "eval")
