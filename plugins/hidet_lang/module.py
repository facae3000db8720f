"""Script modules: hand-written functions that are called from Python, or that stand for a task's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from attrs import evolve

from hidet_core import HidetTypeError, HidetValueError, Task, TensorNode
from hidet_core.ir import volume
from hidet_lang.builder import collecting
from hidet_lang.calls import apply, backend_of, callees, inline_host_calls, written
from hidet_lang.entries import build_module
from hidet_lang.printer import function_text
from hidet_lang.runtime.module import CompiledModule
from hidet_lang.statements import UNBOUNDED, Function
from hidet_lang.tensors import start_of


class IRModule:
    """Translated `functions`, by name. `str` gives their text."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self._all = tuple(functions)  # kernels that a factory makes may share a name
        self.functions = {function.name: function for function in functions}

    def __repr__(self) -> str:
        everything = dict.fromkeys(each for function in self._all for each in callees(function))
        return "\n\n".join(f"# {function.kind}\n{function_text(function)}" for function in everything)

    def _entries(self) -> dict[str, Function]:
        """The functions that can be called from outside."""
        public = {name: each for name, each in self.functions.items() if each.kind == "public"}
        kernels = [each for each in self._all if each.kind.endswith("_kernel")]
        candidates = kernels or list(public.values())
        if "launch" in self.functions and self.functions["launch"] in kernels:
            return public | {"launch": self.functions["launch"]}
        if "launch" not in self.functions and len(candidates) == 1:
            return public | {"launch": candidates[0]}
        if not public:
            found = f"{len(kernels)} kernels" if kernels else "no kernel"
            raise HidetValueError(f"the script module has {found} and no public function; give it one named launch")
        return public

    def build(self, *, arch: str | None = None) -> CompiledModule:
        """Compile the public functions, for this machine unless `arch` names another."""
        return build_module(self._entries(), arch)

    def kernel_for(self, task: Task, backend: str) -> Function:
        """What a schedule would return: the launch function, on the task's inputs and then its outputs."""
        if (launch := self._entries().get("launch")) is None:
            raise HidetValueError(f"the module for the task {task.name!r} needs one kernel, or a function named launch")
        if (found := backend_of(launch)) != backend:
            raise HidetValueError(f"implement_{backend} of the task {task.name!r} returned a module for {found}")
        tensors = task.inputs + task.outputs
        if launch.params and (len(launch.params) != len(tensors) or not all(map(_fits, launch.params, tensors))):
            head = function_text(evolve(launch, body=())).partition(":\n")[0]
            raise HidetTypeError(f"the task {task.name!r} needs a kernel that takes {tensors}, not `{head}`")
        applied = apply(launch, [start_of(node) for node in tensors] if launch.params else [])
        if changed := [node for node in task.inputs if node in written(applied)]:
            raise HidetValueError(f"the kernel {launch.name} writes to {changed[0].name}, an input of {task.name!r}")
        return inline_host_calls(applied)


def _fits(param: object, node: TensorNode) -> bool:
    if not isinstance(param, TensorNode) or param.dtype is not node.dtype:
        return False
    flattened = param.ndim == 1 and (UNBOUNDED in set(param.shape) or volume(param.shape) == volume(node.shape))
    return flattened or param.shape == node.shape


class ScriptModule:
    """Collects the `@script` functions that are defined inside its `with` block."""

    def __init__(self) -> None:
        self._functions: list[Function] = []
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self._open.enter_context(collecting(self._functions))
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def ir_module(self) -> IRModule:
        """The functions, as a task's `implement_cpu` returns them."""
        public = [each.name for each in self._functions if each.kind == "public"]
        if twice := [name for name in public if sum(each.name == name for each in self._functions) > 1]:
            raise HidetValueError(f"the script module defines {twice[0]} twice")
        return IRModule(self._functions)

    def build(self, *, arch: str | None = None) -> CompiledModule:
        """Compile the public functions, for this machine unless `arch` names another."""
        return self.ir_module().build(arch=arch)


def script_module() -> ScriptModule:
    """`with script_module() as module:` collects scripts; `module.build()` makes them callable from Python."""
    return ScriptModule()
