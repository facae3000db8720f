"""A model, built and ready to run."""

import statistics
from collections.abc import Mapping, Sequence
from ctypes import c_double
from pathlib import Path
from typing import Any

import numpy as np

from hidet_core.errors import HidetTypeError, HidetValueError, suggest
from hidet_core.ir.semantics import Array
from hidet_core.runtime.executor import Executor
from hidet_core.runtime.plan import Library, Plan, Step
from hidet_core.runtime.signature import TensorSpec
from hidet_core.runtime.weights import Preparation
from hidet_core.tensor.creation import asarray, from_numpy
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import Memory
from hidet_core.tensor.tensor import Tensor


class CompiledGraph:
    """Made by `compile` and `FlowGraph.build`. Threads may share one; the outputs belong to the caller."""

    def __init__(
        self,
        plan: Plan,
        library: Library,
        preparation: Preparation,
        weights: Sequence[Tensor],
        memory: Memory,
        device: Device,
        threads: int,
    ) -> None:
        self._plan, self._library, self._preparation = plan, library, preparation
        self._memory, self._device, self._threads = memory, device, threads
        self._input_names = [spec.name for spec in plan.signature.inputs]
        self._prepare(weights)

    def _prepare(self, weights: Sequence[Tensor]) -> None:
        """Fold and pack the model's weights, without compiling. Calls in flight finish on the old ones."""
        prepared = self._preparation.run(weights, self._library, self._memory, self._device, self._threads)
        self._executor = Executor(self._plan, self._library.launcher(self._plan), prepared, self._memory, self._device)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"CompiledGraph({inputs}) -> ({outputs}), {len(self.kernels)} kernels on {self._device}"

    @property
    def inputs(self) -> list[TensorSpec]:
        """The `name`, `dtype` and `shape` of each input."""
        return list(self._plan.signature.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        """The `name`, `dtype` and `shape` of each output."""
        return list(self._plan.signature.outputs)

    @property
    def input_names(self) -> list[str]:
        return list(self._input_names)

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self._plan.signature.outputs]

    @property
    def kernels(self) -> list[Step]:
        """The steps of a run, each with its `name`, `provider` (a plugin) and `sources` (the model's nodes)."""
        return list(self._plan.steps)

    @property
    def weights(self) -> list[Tensor]:
        """The constants that the kernels read, after folding and packing."""
        return list(self._executor.weights)

    @property
    def source_dir(self) -> Path:
        """The cache folder with the kernels' source and the commands that compiled it."""
        return self._library.folder

    def __call__(self, *inputs: Any) -> Any:
        """Run on tensors, by position. One output comes back alone, and several as a list."""
        outputs = self.run_async(inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def run_async(self, inputs: Sequence[Any], output_to_torch_tensor: bool = False) -> list[Any]:
        """Run on tensors, by position. On a CPU the work is done when this returns."""
        outputs = self._executor.run(self._tensors(inputs), self._threads)
        return [output.torch() for output in outputs] if output_to_torch_tensor else outputs

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Run on arrays, by name. The outputs are NumPy arrays, in the model's order."""
        outputs = self._executor.run(self._ordered(feeds), self._threads)
        specs = self._plan.signature.outputs
        return {spec.name: output.cpu().numpy() for spec, output in zip(specs, outputs, strict=True)}

    def time_kernels(self, feeds: Mapping[str, Any], repeat: int = 20) -> list[float]:
        """The median time of each of `kernels` over `repeat` runs, in milliseconds."""
        if repeat < 1:
            raise HidetValueError(f"repeat must be at least 1, not {repeat}")
        inputs, runs = self._ordered(feeds), [(c_double * len(self._plan.steps))() for _ in range(repeat)]
        for seconds in runs:
            self._executor.run(inputs, self._threads, seconds=seconds)
        return [1e3 * statistics.median(samples) for samples in zip(*runs, strict=True)]

    def _ordered(self, feeds: Mapping[str, Any]) -> list[Tensor]:
        names = self._input_names
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise HidetTypeError(f"run takes a dict of arrays named {names}, not {type(feeds).__name__}")
        if len(feeds) != len(names) or not all(name in feeds for name in names):
            for name in feeds:
                if name not in names:
                    raise HidetValueError(f"the model has no input {name!r}; {suggest(str(name), names)}")
            missing = [name for name in names if name not in feeds]
            raise HidetValueError(f"missing input{'s' * (len(missing) > 1)}: {', '.join(map(repr, missing))}")
        return [tensor.to(device=self._device) for tensor in self._tensors([feeds[name] for name in names])]

    def _tensors(self, values: Sequence[Any]) -> list[Tensor]:
        if len(values) != len(self._input_names):
            self._plan.signature.check_types(values)
        return [value if type(value) is Tensor else self._convert(value, i) for i, value in enumerate(values)]

    def _convert(self, value: Any, position: int) -> Tensor:
        spec = self._plan.signature.inputs[position]
        try:
            tensor = from_numpy(value) if type(value) is np.ndarray else asarray(value)
        except (HidetTypeError, HidetValueError) as error:
            raise type(error)(f"the input {spec.name!r} must be an array of {spec.dtype}: {error}") from None
        if position in self._plan.donated.values() and not np.may_share_memory(tensor.numpy(), value) and tensor.size:
            raise HidetValueError(f"the input {spec.name!r} is donated, so it must be a contiguous array")
        return tensor
