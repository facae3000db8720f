"""The settings under which passes run."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Self

from hidet_core.errors import HidetTypeError, HidetValueError
from hidet_core.ir.dtypes import DataType
from hidet_core.passes.instruments import GraphPassInstrument
from hidet_core.plugin.methods import provided

_PRECISIONS = ("float32", "float16", "bfloat16", "int8")
_REDUCE_PRECISIONS = ("float32", "float16")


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
        """Compute in `dtype`, keeping the dtypes of the graph's inputs and outputs. None leaves the model's own.

        16 bits are for products and embedding tables alone. "int8" is float16 and the default quantisation rules.
        """
        if dtype is not None and str(dtype) not in _PRECISIONS:
            raise HidetValueError(f"unknown precision {dtype!r}; expected None or one of: {', '.join(_PRECISIONS)}")
        self.configs["precision"] = None if dtype is None else str(dtype)
        return self

    def set_reduce_precision(self, dtype: DataType | str | None = None) -> Self:
        """The type in which 16-bit products are summed; float32 until set. float16 is a permission, not an order."""
        if dtype is not None and str(dtype) not in _REDUCE_PRECISIONS:
            choices = ", ".join(_REDUCE_PRECISIONS)
            raise HidetValueError(f"unknown reduce precision {dtype!r}; expected None or one of: {choices}")
        self.configs["reduce_precision"] = None if dtype is None else str(dtype)
        return self

    def add_quantize_rules(self, patterns: Iterable[Any]) -> Self:
        """Append rewrite rules, such as those of `hidet.graph.quant`. At each operator the first that applies wins."""
        rules = tuple(patterns) if isinstance(patterns, Iterable) else None
        if rules is None or not all(hasattr(rule, "source") and hasattr(rule, "target") for rule in rules):
            raise HidetTypeError(f"add_quantize_rules takes a list of SubgraphRewriteRules, not {patterns!r}")
        self.configs["quantize_patterns"] = [*self.configs.get("quantize_patterns", ()), *rules]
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

    def set_mma(self, mma: str) -> Self:
        """Multiply matrices on tensor cores ("mma"; float32 becomes TF32) or not ("simt"). Unset, 16-bit types do."""
        if mma not in ("simt", "mma"):
            raise HidetValueError(f"set_mma takes 'simt' or 'mma', not {mma!r}")
        self.configs["mma"] = mma
        return self

    def reduce_cuda_compile_mem(self, enable: bool | None = None) -> Self:
        """Fold and pack the weights on the host, and upload only the results. None does so if memory is short."""
        if enable is not None and not isinstance(enable, bool):
            raise HidetValueError(f"reduce_cuda_compile_mem takes True, False or None, not {enable!r}")
        self.configs["reduce_cuda_compile_mem"] = enable
        return self

    def set_verbose(self) -> Self:
        """Print each rewrite: the rule, its plugin, and the nodes that it replaced."""
        self.configs["verbose"] = True
        return self

    def save_graph_instrument(self, out_dir: str | os.PathLike[str]) -> Self:
        """Write the graph into `out_dir` after each pass."""
        self.instruments.append(provided("PassContext.save_graph_instrument")(out_dir))
        return self

    def profile_pass_instrument(
        self, log_file: str | os.PathLike[str] | None = None, print_stdout: bool = False
    ) -> Self:
        """Report each pass's time: to `log_file`, and to standard output if asked or if there is no file."""
        self.instruments.append(provided("PassContext.profile_pass_instrument")(log_file, print_stdout))
        return self


def check_reduce_precision(configs: dict[str, Any]) -> None:
    """The two setters may be called in either order, so they are compared only once a graph is at hand."""
    if configs.get("reduce_precision") == "float16" and (given := configs.get("precision")) not in ("float16", "int8"):
        raise HidetValueError(
            f"float16 reduction needs the precision float16 or int8, not {given}; "
            "with any other, the reduce precision is None or float32"
        )


def prepares_on_host(configs: dict[str, Any]) -> bool | None:
    """Whether the user wants weights folded and packed on the host. None leaves that to the build."""
    return configs.get("reduce_cuda_compile_mem")


def recorded_configs(configs: dict[str, Any]) -> dict[str, Any]:
    """The settings that an optimised graph keeps. They are plain data, so of the rules only the names remain."""
    kept = {name: value for name, value in configs.items() if name not in ("verbose", "quantize_patterns")}
    if rules := configs.get("quantize_patterns"):
        kept["quantized_by"] = tuple(rule.name for rule in rules)
    return kept


def derived_context(configs: dict[str, Any]) -> PassContext:
    """The current context with some settings changed."""
    context, current = PassContext(), PassContext.current()
    context.instruments, context.configs = list(current.instruments), current.configs | configs
    return context


_stack: ContextVar[tuple[PassContext, ...]] = ContextVar("hidet_pass_contexts", default=(PassContext(),))
