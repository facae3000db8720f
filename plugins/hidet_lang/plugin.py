"""The plugin's hooks: kernels that a task brings with it, and a compiled graph as a module or as tasks."""

from hidet_core import Backend, GraphPass, Hook, Schedule, hookimpl
from hidet_core.runtime import GraphView
from hidet_lang import handwritten
from hidet_lang.runtime import views


@hookimpl
def register_pass() -> list[GraphPass]:
    return [GraphPass("handwritten", handwritten.adopt_kernels, phase="lowering")]


@hookimpl
def register_schedule() -> list[Schedule]:
    names = dict.fromkeys(backend.name for backend in Hook.of("register_backend", Backend).records())  # type: ignore[type-abstract]
    return [handwritten.schedule(name) for name in names]


@hookimpl
def register_graph_view() -> list[GraphView]:
    return [GraphView("graph_module", views.graph_module), GraphView("compiled_tasks", views.compiled_tasks)]
