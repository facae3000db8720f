"""The hooks: kernels that a task brings with it, and other ways to run a compiled graph."""

from hidet_core import Backend, GraphPass, Hook, Method, Schedule, hookimpl
from hidet_lang import handwritten
from hidet_lang.runtime import views
from hidet_lang.runtime.piecewise import piecewise


@hookimpl
def register_pass() -> list[GraphPass]:
    return [GraphPass("handwritten", handwritten.adopt_kernels, phase="lowering")]


@hookimpl
def register_schedule() -> list[Schedule]:
    names = dict.fromkeys(backend.name for backend in Hook.of("register_backend", Backend).records())  # type: ignore[type-abstract]
    return [handwritten.schedule(name) for name in names]


@hookimpl
def register_method() -> list[Method]:
    return [
        Method("CompiledGraph.graph_module", views.graph_module),
        Method("CompiledGraph.compiled_tasks", views.compiled_tasks),
        Method("Library.interpreter", piecewise),
    ]
