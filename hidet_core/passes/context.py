"""The settings under which passes run."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import Any, Self

from hidet_core.errors import HidetValueError
from hidet_core.ir.dtypes import DataType
from hidet_core.passes.instruments import GraphPassInstrument, ProfileInstrument, SaveGraphInstrument

_PRECISIONS = ("float32", "float16", "bfloat16", "int8")


class PassContext:
    """Settings (`configs`) and `instruments` for the passes run inside its `with` block. Setters chain.

    While a graph is built, `configs["target"]` is the `Target`; before that there is none.
    """

    def __init__(self) -> None:
        self.instruments: list[GraphPassInstrument] = []
        self.configs: dict[str, Any] = {"precision": None, "verbose": False}

    @staticmethod
    def current() -> PassContext:
        """The innermost context, or the process-wide default."""
        return _stack.get()[-1]

    def __enter__(self) -> Self:
        _stack.set((*_stack.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _stack.set(_stack.get()[:-1])

    def set_precision(self, dtype: DataType | str | None = None) -> Self:
        """Compute in `dtype`, keeping the dtypes of the graph's inputs and outputs. None leaves the model's own."""
        if dtype is not None and str(dtype) not in _PRECISIONS:
            raise HidetValueError(f"unknown precision {dtype!r}; expected None or one of: {', '.join(_PRECISIONS)}")
        self.configs["precision"] = None if dtype is None else str(dtype)
        return self

    def set_use_attention(self, flag: bool = False) -> Self:
        """Allow or forbid a fused kernel for attention. It is allowed until this is called."""
        self.configs["use_attention"] = bool(flag)
        return self

    def set_parallel_k(
        self, disabled: bool = False, default: bool = False, search: bool = False, nparts: int | None = None
    ) -> Self:
        """Split the long sums of matrix products among threads: never, by a heuristic, by tuning, or in `nparts`."""
        modes = {"disabled": disabled, "default": default, "search": search, nparts: nparts is not None}
        chosen = [mode for mode, wanted in modes.items() if wanted]
        if len(chosen) != 1:
            raise HidetValueError("set_parallel_k takes exactly one of disabled, default, search and nparts")
        if nparts is not None and (type(nparts) is not int or nparts < 1):
            raise HidetValueError(f"nparts must be a positive whole number, not {nparts!r}")
        self.configs["parallel_k"] = chosen[0]
        return self

    def set_verbose(self) -> Self:
        """Print each rewrite: the rule, its plugin, and the nodes that it replaced."""
        self.configs["verbose"] = True
        return self

    def save_graph_instrument(self, out_dir: str | os.PathLike[str]) -> Self:
        """Write the graph into `out_dir` after each pass."""
        self.instruments.append(SaveGraphInstrument(out_dir))
        return self

    def profile_pass_instrument(
        self, log_file: str | os.PathLike[str] | None = None, print_stdout: bool = False
    ) -> Self:
        """Report each pass's time: to `log_file`, and to standard output if asked or if there is no file."""
        self.instruments.append(ProfileInstrument(log_file, print_stdout))
        return self


def derived_context(configs: dict[str, Any]) -> PassContext:
    """The current context with some settings changed."""
    context, current = PassContext(), PassContext.current()
    context.instruments, context.configs = list(current.instruments), current.configs | configs
    return context


_stack: ContextVar[tuple[PassContext, ...]] = ContextVar("hidet_pass_contexts", default=(PassContext(),))
