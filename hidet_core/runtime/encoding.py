"""Sizes, signatures and plans as JSON."""

from collections.abc import Container
from typing import Any, get_args

from attrs import asdict, fields

from hidet_core.errors import UnsupportedError
from hidet_core.ir.dtypes import data_type
from hidet_core.ir.expr import Call, Const, Dim, Expr, Symbol
from hidet_core.ir.guards import Guard
from hidet_core.ir.shapes import as_dim
from hidet_core.ir.traverse import walk
from hidet_core.runtime import program
from hidet_core.runtime.plan import Alternative, ExternalCall, ExternalOperand, Plan, Step
from hidet_core.runtime.signature import Signature, TensorSpec

_INSTRUCTIONS = {kind.__name__.lower(): kind for kind in get_args(program.Instruction)}


class Encoder:
    """Expressions share their parts, so each is a row of the table `expressions`, which refers to earlier rows."""

    def __init__(self) -> None:
        self.expressions: list[list[Any]] = []
        self._rows: dict[Expr, int] = {}

    def expression(self, expr: Expr) -> int:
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
        return size if isinstance(size, int) else {"row": self.expression(size)}

    def spec(self, spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "dtype": spec.dtype.name, "shape": list(map(self.size, spec.shape))}

    def guard(self, guard: Guard) -> dict[str, Any]:
        return {"condition": self.expression(guard.condition), "reason": guard.reason, "sources": guard.sources}

    def step(self, step: Step) -> dict[str, Any]:
        return {
            "kind": "library" if step.call else "kernel",
            **{key: getattr(step, key) for key in ("name", "provider", "sources", "kernel", "buffers", "sizes")},
            "inputs": list(map(self.spec, step.inputs)),
            "outputs": list(map(self.spec, step.outputs)),
            "flops": self.size(step.flops),
            "schedule": step.schedule,
            "knobs": dict(step.knobs),
            "rivals": [asdict(rival) for rival in step.alternatives],
            **({"in_place": True} if step.in_place else {}),
            **({"call": asdict(step.call)} if step.call else {}),
        }

    def instruction(self, instruction: program.Instruction) -> dict[str, Any]:
        def encoded(value: Any) -> Any:
            match value:
                case tuple():
                    return list(map(encoded, value))
                case Expr():
                    return {"row": self.expression(value)}
                case Guard():
                    return self.guard(value)
                case TensorSpec():
                    return self.spec(value)
            return self.instruction(value) if isinstance(value, program.Instruction) else value

        operands = {field.name: encoded(getattr(instruction, field.name)) for field in fields(type(instruction))}
        return {"kind": type(instruction).__name__.lower(), **operands}

    def plan(self, plan: Plan) -> dict[str, Any]:
        return {
            "inputs": list(map(self.spec, plan.signature.inputs)),
            "outputs": list(map(self.spec, plan.signature.outputs)),
            "guards": list(map(self.guard, plan.signature.guards)),
            "symbols": [symbol.name for symbol in plan.symbols],
            "slots": [list(map(self.size, slot)) for slot in plan.slots],
            "steps": list(map(self.step, plan.steps)),
            **({"program": list(map(self.instruction, plan.program.body))} if plan.program else {}),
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


def _external_call(record: dict[str, Any]) -> ExternalCall:
    inputs, outputs = (
        tuple(ExternalOperand(x["buffer"], tuple(x["order"]), x["constant"]) for x in record[key])
        for key in ("inputs", "outputs")
    )
    operators = tuple((name, attrs) for name, attrs in record["operators"])
    return ExternalCall(record["library"], operators, record["main"], inputs, outputs)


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
        return self._rows[row]

    def size(self, record: Any) -> Dim:
        return record if isinstance(record, int) else as_dim(self._rows[record["row"]])

    def spec(self, record: dict[str, Any]) -> TensorSpec:
        return TensorSpec(record["name"], data_type(record["dtype"]), tuple(map(self.size, record["shape"])))

    def guard(self, record: dict[str, Any]) -> Guard:
        return Guard(self._rows[record["condition"]], record["reason"], tuple(record["sources"]))

    def rival(self, record: dict[str, Any], positions: list[int]) -> Alternative:
        buffers, sizes = tuple(record["buffers"]), tuple(positions[size] for size in record["sizes"])
        return Alternative(
            record["provider"], record["schedule"], record["knobs"], record["kernel"], buffers, sizes, record["exact"]
        )

    def step(self, record: dict[str, Any], positions: list[int]) -> Step:
        """`positions` has the place in the new plan of each of the saved plan's symbols."""
        _check_kind(record, ["kernel", "library"], "a step")
        return Step(
            record["name"],
            record["provider"],
            tuple(record["sources"]),
            record["kernel"],
            tuple(record["buffers"]),
            tuple(positions[size] for size in record["sizes"]),
            tuple(map(self.spec, record["inputs"])),
            tuple(map(self.spec, record["outputs"])),
            self.size(record["flops"]),
            record.get("schedule", ""),
            record.get("knobs", {}),
            tuple(self.rival(rival, positions) for rival in record.get("rivals", ())),
            record.get("in_place", False),
            _external_call(record["call"]) if record["kind"] == "library" else None,
        )

    def instruction(self, record: dict[str, Any]) -> program.Instruction:
        def decoded(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return tuple(decoded(name, item) for item in value)
            if not isinstance(value, dict) or name == "attributes":
                return value
            if "row" in value:
                return self._rows[value["row"]]
            return {"guard": self.guard, "inputs": self.spec, "outputs": self.spec}.get(name, self.instruction)(value)

        _check_kind(record, _INSTRUCTIONS, "an instruction")
        kind = _INSTRUCTIONS[record["kind"]]
        operands = {field.name: decoded(field.name, record[field.name]) for field in fields(kind)}
        instruction: program.Instruction = kind(**operands)
        return instruction

    def plan(self, record: dict[str, Any]) -> Plan:
        inputs, outputs = (tuple(map(self.spec, record[key])) for key in ("inputs", "outputs"))
        signature = Signature(inputs, outputs, tuple(map(self.guard, record["guards"])))
        names = [symbol.name for symbol in Plan(signature, (), (), {}).symbols]
        control = None
        if "program" in record:
            assigned = tuple(Symbol(name) for name in record["symbols"] if name not in names)
            control = program.Program(assigned, tuple(map(self.instruction, record["program"])))
            names += [symbol.name for symbol in assigned]
        positions = [names.index(name) for name in record["symbols"]]
        slots = tuple(tuple(map(self.size, slot)) for slot in record["slots"])
        steps = tuple(self.step(step, positions) for step in record["steps"])
        rows = record.get("dispatch", ())
        table = {tuple(row["bucket"][name] for name in names[1:]): tuple(row["choices"]) for row in rows}
        for choices in table.values():
            if not all(0 <= choice <= len(step.alternatives) for step, choice in zip(steps, choices, strict=True)):
                raise ValueError("its dispatch table chooses a rival that is not there")
        return Plan(signature, slots, steps, dict(record["donated"]), table, control)
