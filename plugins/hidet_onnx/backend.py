"""ONNX's backend interface, through which its test runner drives a compiler.

Unlike a compiled graph, a backend takes and gives all of ONNX's values: sequences as lists, empty optionals as None,
and the narrow element types as the arrays of ml_dtypes. It builds once for each arrangement of such inputs.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from hidet_core import CompiledGraph, HidetError, HidetTypeError, HidetValueError, asarray, compile
from hidet_onnx.flattening import Flattened
from hidet_onnx.module import input_names, parse_model

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A model that is ready to run. One whose inputs are tensors of known rank is built at once."""

    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        self._graph, self._options = parse_model(model), {"device": device.lower(), **options}
        self._names = input_names(self._graph)
        self._outputs = base.namedtupledict("Outputs", self._graph.outputs)
        self._builds: dict[Hashable, CompiledGraph] = {}
        declared = [self._graph.inputs[name] for name in self._names]
        if all(each.shape is not None and not each.containers for each in declared):
            self._build(Flattened.of(self._graph, None)[0])

    def _build(self, flat: Flattened) -> CompiledGraph:
        key = *flat.inputs.items(), *flat.sequences.items()
        if key not in self._builds:
            self._builds[key] = compile(flat, **self._options)
        return self._builds[key]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict, or one array. The result is indexed by position or name."""
        if kwargs:
            raise HidetTypeError(f"run takes no option {next(iter(kwargs))!r}")
        if not isinstance(inputs, Mapping):
            listed = list(inputs) if isinstance(inputs, Sequence) else [inputs]
            if len(listed) != len(self._names):
                raise HidetTypeError(f"the model takes the inputs {self._names}, but got {len(listed)}")
            inputs = dict(zip(self._names, listed, strict=True))
        if not {*self._names} <= {*inputs} <= {*self._graph.inputs}:
            raise HidetValueError(f"the model takes the inputs {self._names}, not {list(inputs)}")
        flat, feeds = Flattened.of(self._graph, inputs)
        outputs: tuple[Any, ...] = self._outputs(*flat.assemble(self._build(flat).run(feeds)))
        return outputs


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Further arguments are those of `compile`."""
        # ONNX's runner passes each test's tolerances on to the backend, though only the runner uses them.
        return BackendRep(model, device, {name: x for name, x in kwargs.items() if name not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """One node on a list of arrays, at `opset_version` or else the newest."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether a tensor can be put on "CPU", "CUDA" or "CUDA:1"."""
        try:
            asarray(0).to(device=device.lower())
        except HidetError:
            return False
        return True


prepare, supports_device = Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
