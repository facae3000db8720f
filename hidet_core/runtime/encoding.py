"""Sizes, signatures and plans as JSON."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, get_args

from attrs import Attribute, fields, has

from hidet_core.errors import UnsupportedError
from hidet_core.ir.dtypes import data_type
from hidet_core.ir.expr import Call, Const, Dim, Expr, Symbol
from hidet_core.ir.guards import Guard
from hidet_core.ir.shapes import as_dim
from hidet_core.ir.traverse import walk
from hidet_core.runtime import program
from hidet_core.runtime.plan import THREADS, Alternative, ExternalCall, ExternalOperand, Plan, Step
from hidet_core.runtime.signature import Signature, TensorSpec

_INSTRUCTIONS = {kind.__name__.lower(): kind for kind in get_args(program.Instruction)}


def _key(field: "Attribute[Any]") -> str:
    """A field's name in saved files."""
    return "rivals" if field.name == "alternatives" else field.name


class Encoder:
    """Expressions share their parts, so each is a row of the table `expressions`, which refers to earlier rows."""

    def __init__(self) -> None:
        self.expressions: list[list[Any]] = []
        self._rows: dict[Expr, int] = {}

    def expression(self, expr: Expr) -> int:
        """The row of `expr` in `expressions`, to which it and its parts are added if they are new."""
        for node in () if expr in self._rows else walk(expr):
            if node not in self._rows:
                self.expressions.append(self._row(node))
                self._rows[node] = len(self._rows)
        return self._rows[expr]

    def _row(self, node: Expr) -> list[Any]:
        match node:
            case Symbol(name):
                return ["symbol", name]
            case Const(value, dtype):
                return ["const", dtype.name, repr(value) if dtype.is_float() else value]  # JSON has no infinity
        assert isinstance(node, Call), "a size reads no tensor"
        return [node.op, node.dtype.name, *(self._rows[arg] for arg in node.args)]

    def size(self, size: Dim) -> Any:
        """A number as it is, and an expression as a reference to its row."""
        return size if isinstance(size, int) else {"row": self.expression(size)}

    def spec(self, spec: TensorSpec) -> dict[str, Any]:
        """A spec's record in the manifest."""
        return {"name": spec.name, "dtype": spec.dtype.name, "shape": list(map(self.size, spec.shape))}

    def guard(self, guard: Guard) -> dict[str, Any]:
        """A guard's record in the manifest."""
        return {"condition": self.expression(guard.condition), "reason": guard.reason, "sources": guard.sources}

    def _part(self, value: Any) -> Any:
        """A step or an instruction, or one of their fields."""
        match value:
            case tuple():
                return list(map(self._part, value))
            case Expr():
                return self.size(value)
            case Guard():
                return self.guard(value)
            case TensorSpec():
                return self.spec(value)
            case Mapping():
                return dict(value)
            case _ if not has(type(value)):
                return value
        parts = {_key(field): getattr(value, field.name) for field in fields(type(value))}
        record = {key: self._part(part) for key, part in parts.items() if part is not None}
        if isinstance(value, Step):
            return {"kind": "library" if value.call else "kernel", **record}
        return {"kind": type(value).__name__.lower(), **record} if isinstance(value, program.Instruction) else record

    def plan(self, plan: Plan) -> dict[str, Any]:
        """A plan's record in the manifest."""
        return {
            "inputs": list(map(self.spec, plan.signature.inputs)),
            "outputs": list(map(self.spec, plan.signature.outputs)),
            "guards": list(map(self.guard, plan.signature.guards)),
            "symbols": [symbol.name for symbol in plan.symbols],
            "slots": [list(map(self.size, slot)) for slot in plan.slots],
            "steps": self._part(plan.steps),
            **({} if plan.program.is_straight_line else {"program": self._part(plan.program.body)}),
            "donated": sorted(plan.donated.items()),
            "dispatch": [
                {
                    "bucket": {s.name: size for s, size in zip(plan.signature.symbols, bucket, strict=True)},
                    "choices": choices,
                }
                for bucket, choices in plan.table.items()
            ],
        }


def _check_kind(record: dict[str, Any], known: Container[str], what: str) -> None:
    if record["kind"] not in known:
        raise UnsupportedError(
            f"the saved plan has {what} of the kind {record['kind']!r}, which this hidet-core does not know; upgrade it"
        )


class Decoder:
    """The inverse of `Encoder`, given its table."""

    def __init__(self, expressions: list[list[Any]]) -> None:
        self._rows: list[Expr] = []
        for op, first, *rest in expressions:
            if op == "symbol":
                self._rows.append(Symbol(first))
            elif op == "const":
                dtype = data_type(first)
                self._rows.append(Const(float(rest[0]) if dtype.is_float() else rest[0], dtype))
            else:
                self._rows.append(Call(op, tuple(self._rows[row] for row in rest), data_type(first)))

    def expression(self, row: int) -> Expr:
        """The expression in a row of the table."""
        return self._rows[row]

    def size(self, record: Any) -> Dim:
        """A number or an expression."""
        return record if isinstance(record, int) else as_dim(self._rows[record["row"]])

    def spec(self, record: dict[str, Any]) -> TensorSpec:
        """A tensor's name, dtype and shape."""
        return TensorSpec(record["name"], data_type(record["dtype"]), tuple(map(self.size, record["shape"])))

    def guard(self, record: dict[str, Any]) -> Guard:
        """A condition on sizes."""
        return Guard(self._rows[record["condition"]], record["reason"], tuple(record["sources"]))

    def _record(self, kind: Any, record: dict[str, Any], **readers: Callable[[Any], Any]) -> Any:
        """An attrs class from its fields. Lists become tuples, and `readers` decode the fields they name."""

        def decoded(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return tuple(decoded(name, item) for item in value)
            if name in readers:
                return readers[name](value)
            return self._rows[value["row"]] if isinstance(value, dict) else value

        return kind(**{x.name: decoded(x.name, record[_key(x)]) for x in fields(kind) if _key(x) in record})

    def _step(self, record: dict[str, Any], positions: list[int]) -> Any:
        """`positions` has the place in the new plan of each of the saved plan's symbols."""
        _check_kind(record, ["kernel", "library"], "a step")
        read = partial(self._record, knobs=dict, sizes=positions.__getitem__)
        operand = partial(read, ExternalOperand)
        call = partial(read, ExternalCall, operators=lambda part: part, inputs=operand, outputs=operand)
        alternative = partial(read, Alternative)
        return read(Step, record, inputs=self.spec, outputs=self.spec, alternatives=alternative, call=call)

    def _instruction(self, record: dict[str, Any]) -> Any:
        _check_kind(record, _INSTRUCTIONS, "an instruction")
        blocks = dict.fromkeys(("then", "otherwise", "body"), self._instruction)
        kind = _INSTRUCTIONS[record["kind"]]
        return self._record(
            kind, record, guard=self.guard, inputs=self.spec, outputs=self.spec, attributes=dict, **blocks
        )

    def plan(self, record: dict[str, Any]) -> Plan:
        """A plan of any version."""
        inputs, outputs = (tuple(map(self.spec, record[key])) for key in ("inputs", "outputs"))
        signature = Signature(inputs, outputs, tuple(map(self.guard, record["guards"])))
        given = [THREADS.name, *(symbol.name for symbol in signature.symbols)]
        assigned = [name for name in record["symbols"] if name not in given]
        positions = list(map([*given, *assigned].index, record["symbols"]))
        slots = tuple(tuple(map(self.size, slot)) for slot in record["slots"])
        steps = tuple(self._step(step, positions) for step in record["steps"])
        code = program.Program.of_launches(len(steps), tuple(map(Symbol, assigned)))
        if "program" in record:
            code = program.Program(code.symbols, tuple(map(self._instruction, record["program"])))
        rows = record.get("dispatch", ())
        table = {tuple(row["bucket"][name] for name in given[1:]): tuple(row["choices"]) for row in rows}
        for choices in table.values():
            if not all(0 <= choice <= len(step.alternatives) for step, choice in zip(steps, choices, strict=True)):
                raise ValueError("its dispatch table chooses an alternative that is not there")
        return Plan(signature, slots, steps, dict(record["donated"]), table, code)
