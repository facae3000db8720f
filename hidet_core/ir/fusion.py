"""A task together with the elementwise work that has been fused around it."""

from collections.abc import Mapping
from typing import Any

from attrs import fields, frozen

from hidet_core.ir.compute import Computed, GridCompute, TensorNode
from hidet_core.ir.expr import Call, Const, Expr, Load, Readable, Reduce, Symbol, Var
from hidet_core.ir.task import Task
from hidet_core.ir.traverse import symbols_in, walk


@frozen(eq=False)
class Write:
    """`tensor[indices] = value`."""

    tensor: TensorNode
    indices: tuple[Expr, ...]
    value: Expr


@frozen(eq=False)
class Epilogue:
    """What to do in place of storing `result` at `axes` of one of the task's outputs."""

    axes: tuple[Var, ...]
    result: Var
    writes: tuple[Write, ...]


@frozen(eq=False)
class Fusion:
    """One kernel's meaning. The kernel reads `inputs` and writes `outputs`; a schedule sees only `task`.

        inputs --prologue--> task.inputs --task--> task.outputs --epilogue--> outputs

    Each of the task's tensors is either `direct`ly one of the kernel's, or has a prologue or an epilogue. A scatter
    finds its base already in its output, and has it among `inputs` only if it reads it for something else.
    """

    task: Task
    inputs: tuple[TensorNode, ...]
    outputs: tuple[TensorNode, ...]
    direct: Mapping[Readable, TensorNode]
    prologues: Mapping[Readable, GridCompute]
    epilogues: Mapping[Readable, Epilogue]

    @property
    def symbols(self) -> list[Symbol]:
        """The sizes on which the result depends."""
        writes = [write for epilogue in self.epilogues.values() for write in epilogue.writes]
        parts = [size for node in self.inputs + self.outputs for size in node.shape]
        parts += [prologue.value for prologue in self.prologues.values()]
        parts += [part for write in writes for part in (*write.indices, write.value)]
        return symbols_in([*self.task.symbols, *parts])

    def fingerprint(self) -> object:
        """Equal for two fusions that differ only in names, so that their code is generated once."""
        task = self.task
        parts = [self.inputs, self.outputs, task.inputs, task.outputs, self.direct, self.prologues, self.epilogues]
        return type(task), repr(task.attrs), structure(parts)


def structure(root: object) -> object:
    """A flat description of definitions and expressions, with variables and tensors numbered as they appear."""
    numbers: dict[object, int] = {}
    tokens: list[object] = []

    def define(thing: object, *description: object) -> None:
        numbers[thing] = len(numbers)
        tokens.append(description)

    def define_expr(node: Expr) -> None:
        match node:
            case Const() | Symbol():
                define(node, node.dtype, repr(node.value) if isinstance(node, Const) else (node.name,))
            case Var(_, dtype, extent):
                define(node, "var", dtype, describe(extent))
            case Load(tensor, indices):
                define(node, "load", describe(tensor), describe(indices))
            case Reduce(kind, axes, body):
                define(node, kind, describe(axes), numbers[body])
            case Call(op, args, dtype):
                define(node, op, dtype, *(numbers[arg] for arg in args))

    def describe(thing: Any) -> object:
        if isinstance(thing, Expr | TensorNode) and thing in numbers:
            return "#", numbers[thing]
        match thing:
            case Expr():
                for node in walk(thing):
                    if node not in numbers:
                        define_expr(node)
            case TensorNode():
                rest = [getattr(thing, f.name) for f in fields(type(thing)) if f.name not in ("name", "serial")]
                define(thing, isinstance(thing, Computed) and type(thing), describe(rest))
            case Write() | Epilogue():
                return describe([getattr(thing, f.name) for f in fields(type(thing))])
            case Mapping():
                return describe(list(thing.items()))
            case list() | tuple():
                return tuple(map(describe, thing))
            case _:
                return thing
        return "#", numbers[thing]

    return describe(root), tuple(tokens)
