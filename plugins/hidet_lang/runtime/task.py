"""One operator's kernels, as a module whose call allocates the outputs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hidet_core import HidetIndexError, Tensor, TensorSpec
from hidet_core.ir import Shape, as_dim, substitute
from hidet_core.runtime import Kind, PathLike, listed
from hidet_lang.runtime.arguments import scalar_tensor
from hidet_lang.runtime.function import CompiledFunction
from hidet_lang.runtime.module import CompiledModule

TASK_FILE = Kind("compiled task", 2, "load_compiled_task")

# The function behind a call. Its plan has outputs of its own, and chooses among the candidates.
RUN = "run"


class CompiledTask(CompiledModule):
    """A module with a function `launch_i(*inputs, *outputs)` for each candidate kernel.

    A call picks the best for the shapes, and allocates the outputs. After the `inputs`, a call and each launch take an
    integer for each of `sizes`: those that the inputs' shapes do not decide.
    """

    _kind = TASK_FILE
    _file_name = "task.hidet"

    def __init__(self, task_dir: PathLike, *, mmap: bool = False) -> None:
        super().__init__(task_dir, mmap=mmap)

    def _adopt(self, compiled: Mapping[str, CompiledFunction], home: Callable[[Any], Path]) -> None:
        super()._adopt(compiled, home)
        self._run: CompiledFunction = self.functions.pop(RUN)
        self._signature = self._run._variant.plan.signature
        self.sizes = [each.name for each in self._run.func_type if each.kind == "size"]
        self.functions |= {"get_input_shape": self.get_input_shape, "get_output_shape": self.get_output_shape}

    def __repr__(self) -> str:
        inputs, outputs = ", ".join([*map(str, self.inputs), *self.sizes]), ", ".join(map(str, self.outputs))
        return f"CompiledTask({inputs}) -> ({outputs})"

    @property
    def task_dir(self) -> Path:
        """A folder with the saved task and its source."""
        return self.module_dir

    @property
    def inputs(self) -> list[TensorSpec]:
        """The `name`, `dtype` and `shape` of each input."""
        return list(self._signature.inputs[: len(self._signature.inputs) - len(self.sizes)])

    @property
    def outputs(self) -> list[TensorSpec]:
        """The `name`, `dtype` and `shape` of each output."""
        return list(self._signature.outputs)

    def get_input_shape(self, index: int) -> Shape:
        """The shape of an input, in which a size may be an expression."""
        return _pick(self.inputs, index, "input").shape

    def get_output_shape(self, index: int, *inputs: Any) -> Shape:
        """The shape of an output: as declared, or in numbers if given the arguments of a call."""
        shape = _pick(self.outputs, index, "output").shape
        if not inputs:
            return shape
        sizes = self._signature.bind([x.shape for x in self._run._inputs(self._wrap_scalars(inputs))])
        return tuple(size if isinstance(size, int) else as_dim(substitute(size, sizes)) for size in shape)

    def _wrap_scalars(self, args: Sequence[Any]) -> list[Any]:
        wrapped = list(args)
        for i, (spec, parameter, value) in enumerate(zip(self.inputs, self._run.func_type, args, strict=False)):
            if not spec.shape and not hasattr(value, "__dlpack__"):
                wrapped[i] = scalar_tensor(parameter, value, self._run.device)
        return wrapped

    def run_async(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Run on tensors; a Python scalar can stand for one of rank 0. On a CPU the work is done when this returns."""
        return self._run._run(self._run._inputs(self._wrap_scalars(listed(inputs, "run_async"))))

    def __call__(self, *inputs: Any) -> Any:
        """`run_async`, giving one output alone and several as a list."""
        outputs = self.run_async(inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def profile(self, *args: Any, warmup: int = 1, number: int = 2, repeat: int = 10) -> list[float]:
        """After `warmup` calls, `repeat` means over `number` calls each, in milliseconds."""
        return self._run.profile(*self._wrap_scalars(args), warmup=warmup, number=number, repeat=repeat)


def _pick(specs: Sequence[TensorSpec], index: int, role: str) -> TensorSpec:
    if not isinstance(index, int) or not -len(specs) <= index < len(specs):
        raise HidetIndexError(f"the task has {len(specs)} {role}s, and none numbered {index!r}")
    return specs[index]


def load_compiled_task(compiled_task_dir: PathLike, *, mmap: bool = False) -> CompiledTask:
    """Open a task's folder: its `task_dir`, or one that it was saved to. `mmap` is as for `load_compiled_graph`."""
    return CompiledTask(compiled_task_dir, mmap=mmap)
