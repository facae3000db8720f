"""A Task: the definition of one operator, and what follows from it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from attrs import evolve

from hidet_core.errors import HidetTypeError, HidetValueError
from hidet_core.ir.compute import Computed, GridCompute, TensorInput, TensorNode
from hidet_core.ir.expr import Dim, Expr, Load, Readable, Reduce, Symbol
from hidet_core.ir.guards import Guard
from hidet_core.ir.placement import PrimitiveCompute
from hidet_core.ir.shapes import ravel, volume
from hidet_core.ir.traverse import loads, replace_loads, symbols_in, tensors_read, walk


def reductions(expr: Expr) -> list[Reduce]:
    return [node for node in walk(expr) if isinstance(node, Reduce)]


class Task:
    """Outputs defined in terms of inputs. `guards` are the conditions on sizes under which that is valid."""

    is_opaque: ClassVar[bool] = False
    """What runs it treats its tensors as plain memory, so nothing is fused into it."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[TensorNode],
        outputs: Sequence[TensorNode],
        *,
        attributes: Mapping[str, Any] | None = None,
        guards: Iterable[Guard] = (),
    ) -> None:
        self.name = name
        self.inputs: list[TensorNode] = list(inputs)
        self.outputs: list[TensorNode] = list(outputs)
        self.attrs = dict(attributes or {})
        self.guards = tuple(guards)
        if not all(isinstance(node, TensorInput) for node in inputs):
            raise HidetTypeError(f"the inputs of the task {name!r} must come from tensor_input or input_like")
        if not outputs or not all(isinstance(node, Computed) for node in outputs) or len(set(outputs)) < len(outputs):
            raise HidetTypeError(f"the outputs of the task {name!r} must be distinct results of compute")
        self.primitive = next((node for node in outputs if isinstance(node, PrimitiveCompute)), None)
        if self.primitive and (len(outputs) > 1 or not set(inputs).issuperset(tensors_read(*self.primitive.parts))):
            raise HidetValueError(
                f"the scatter or sort in the task {name!r} must be its only output, and read only inputs"
            )

    def __deepcopy__(self, memo: object) -> "Task":
        return self  # it is immutable, and its expressions know its nodes by identity

    def __repr__(self) -> str:
        lines = [f"{s.name}[{', '.join(axis.name for axis in s.axes)}] = {s.value}" for s in self.stages.values()]
        return "\n  ".join([f"task {self.name}({', '.join(map(repr, self.inputs))}):", *lines])

    @cached_property
    def stages(self) -> dict[Readable, Computed]:
        """The nodes that must be stored, in order, each with its definition after the rest have been inlined.

        Those are the outputs, and whatever holds a reduction or a scan.
        """
        stages: dict[Readable, Computed] = {}
        inlined: dict[Readable, Computed] = {}
        given = set(self.inputs)

        def read(load: Load) -> Expr | None:
            return inlined[load.tensor].at(load.indices) if load.tensor in inlined else None

        def visit(node: Readable) -> None:
            if not isinstance(node, Computed):
                if node not in given:
                    raise HidetValueError(f"the task {self.name!r} reads {node.name!r}, which is not among its inputs")
            elif isinstance(node, PrimitiveCompute) and node is not self.primitive:
                raise HidetValueError(
                    f"the task {self.name!r} reads the scatter or sort {node.name!r}; split it in two"
                )
            elif node not in stages and node not in inlined:
                for operand in tensors_read(node.value):
                    visit(operand)
                definition = evolve(node, value=replace_loads(node.value, read)) if inlined else node
                stored = node in self.outputs or not isinstance(node, GridCompute) or reductions(node.value)
                (stages if stored else inlined)[node] = definition

        for output in self.outputs:
            visit(output)
        return stages

    @cached_property
    def formula(self) -> GridCompute | None:
        """The definition of the only output, if it needs no reduction. Such a task can be fused into others."""
        match list(self.stages.values()):
            case [GridCompute() as only] if not reductions(only.value):
                return only
        return None

    @cached_property
    def is_view(self) -> bool:
        """Whether the output is the first input's memory under another shape."""
        formula = self.formula
        if formula is None or not isinstance(formula.value, Load) or formula.value.tensor is not self.inputs[0]:
            return False
        source = formula.value
        same_offset = ravel(source.indices, source.tensor.shape) is ravel(formula.axes, formula.shape)
        return same_offset and bool(volume(source.tensor.shape) == volume(formula.shape))

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The symbols on which the result depends."""
        parts: list[Dim] = [size for node in (*self.inputs, *self.stages) for size in node.shape]
        values = [stage.value for stage in self.stages.values()]
        if self.primitive:
            values += self.primitive.parts
            parts += self.primitive.grid
        for value in values:
            parts += [value, *(k.extent for r in reductions(value) for k in r.axes if k.extent is not None)]
        return symbols_in(parts)

    @cached_property
    def work(self) -> Dim:
        """How many times an innermost expression is evaluated."""
        total: Any = self.primitive.work if self.primitive else 0
        for stage in self.stages.values():
            inner = [volume(k.extent for k in r.axes if k.extent is not None) for r in reductions(stage.value)]
            total = total + volume([*stage.shape, sum(inner) if inner else 1])
        return volume([total])

    @property
    def flops(self) -> Dim:
        """`work`, counted twice in a sum of products."""
        sums = [r.body for stage in self.stages.values() for r in reductions(stage.value) if r.kind == "sum"]
        return volume([self.work, 2 if any(len(loads(body)) > 1 for body in sums) else 1])
