"""A graph as readable text."""

import textwrap
from collections.abc import Sequence

from hidet_core.graph.literals import is_literal
from hidet_core.graph.operator import ControlOp, Operator
from hidet_core.tensor.tensor import Tensor


def graph_text(
    input_names: Sequence[str], inputs: Sequence[Tensor], nodes: Sequence[Operator], outputs: Sequence[Tensor]
) -> str:
    """One line for each operator, with the model's node names as a comment."""
    names = dict(zip(inputs, input_names, strict=True))
    lines = [f"graph({', '.join(f'{names[x]}: {x.signature()}' for x in inputs)}):"]

    def define(tensor: Tensor, prefix: str) -> str:
        names[tensor] = f"{prefix}{len(names) - len(inputs)}"
        return f"{names[tensor]}: {tensor.signature()}"

    def use(tensor: Tensor) -> str:
        if tensor not in names:
            if tensor.ndim == 0 and is_literal(tensor):
                return f"{tensor.dtype}({tensor.item():{'.7g' if tensor.dtype.is_float() else ''}})"
            lines.append(f"    {define(tensor, 'w')} = constant")
        return names[tensor]

    for op in nodes:
        arguments = [*map(use, op.inputs), *(f"{name}={value!r}" for name, value in op.attrs.items())]
        results = ", ".join(define(y, "t") for y in op.outputs)
        comment = f"  # {', '.join(map(repr, op.sources))}" if op.sources else ""
        lines.append(f"    {results} = {op.name}({', '.join(arguments)}){comment}")
        for name, inner in op.attrs.items() if isinstance(op, ControlOp) else ():
            if hasattr(inner, "nodes"):
                lines.append(textwrap.indent(f"{name}: {inner}", " " * 8))
    returned = ", ".join(map(use, outputs))
    return "\n".join([*lines, f"    return {returned}".rstrip()])
