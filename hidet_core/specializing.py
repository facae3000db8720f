"""A model in which an input decides a rank or an axis: it is built anew for each value of that input."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from hidet_core.errors import UnsupportedError
from hidet_core.graph.frontend import ImportOptions
from hidet_core.graph.literals import ValuesNeeded
from hidet_core.ir.semantics import Array
from hidet_core.runtime.compiled_graph import CompiledGraph
from hidet_core.runtime.plan import Plan
from hidet_core.runtime.signature import Signature, TensorSpec
from hidet_core.tensor.tensor import Tensor

# Imports the model under these options, and builds it.
Builder: TypeAlias = Callable[[ImportOptions], CompiledGraph]

MAX_BUILDS = 16


class SpecializingGraph(CompiledGraph):
    """Builds on first sight of each value of the inputs `deciding`, and keeps the builds that were used last.

    It can run, and list its inputs. For all else, saving included, take one build from `specialized`.
    """

    def __init__(self, build: Builder, options: ImportOptions, error: ValuesNeeded) -> None:
        self._build, self._options, self._device = build, options, options.device
        self.deciding, self._reason = options.inputs_behind(error), str(error)
        self._entry = Plan(Signature(options.made_inputs(), ()), (), (), {})
        self._input_names = [spec.name for spec in self.inputs]
        self._builds: dict[object, CompiledGraph] = {}
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        if name in ("_plan", "_variant", "_variants", "_executor", "graph_string"):
            raise UnsupportedError(
                f"this graph is built anew for each value of {', '.join(map(repr, self.deciding))} ({self._reason}); "
                "make that a constant of the model, or take the build for one value from `specialized(feeds)`"
            )
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"CompiledGraph({', '.join(map(str, self.inputs))}), built for each value of {', '.join(self.deciding)}"

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(self._entry.signature.inputs)

    def specialized(self, feeds: Mapping[str, Any]) -> CompiledGraph:
        """The build for these inputs. The values of `deciding` are part of it, whatever a call then gives for them."""
        return self._for(self._checker()._ordered(feeds))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        return self.specialized(feeds).run(feeds)

    def run_async(self, inputs: Sequence[Any], output_to_torch_tensor: bool = False) -> list[Any]:
        return self._for(self._checker()._tensors(inputs)).run_async(inputs, output_to_torch_tensor)

    def time_kernels(self, feeds: Mapping[str, Any], repeat: int = 20) -> list[float]:
        return self.specialized(feeds).time_kernels(feeds, repeat)

    def _checker(self) -> CompiledGraph:
        """As much of a graph as it takes to check and convert inputs."""
        checker = object.__new__(CompiledGraph)
        checker._plan, checker._input_names, checker._device = self._entry, self._input_names, self._device
        return checker

    def _for(self, inputs: Sequence[Tensor]) -> CompiledGraph:
        self._entry.signature.check_types(inputs)
        self._entry.signature.bind([x.shape for x in inputs])
        given = dict(zip(self._input_names, inputs, strict=True))
        with self._lock:
            while True:
                values = {name: given[name].cpu().copy() for name in self.deciding}
                key = tuple(x.numpy().tobytes() for x in values.values())
                options = self._options.knowing(values)
                try:
                    self._builds[key] = self._builds.pop(key) if key in self._builds else self._build(options)
                except ValuesNeeded as error:  # a later node needs another input too
                    if not (more := [name for name in options.inputs_behind(error) if name not in values]):
                        raise
                    self.deciding += more
                    continue
                if len(self._builds) > MAX_BUILDS:
                    del self._builds[next(iter(self._builds))]
                return self._builds[key]
