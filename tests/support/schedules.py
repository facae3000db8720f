"""Ways to steer a build: leave out the schedules, or pretend to be another CPU."""

from contextlib import contextmanager
from unittest import mock

from attrs import evolve

from hidet_core.build.schedule import SCHEDULES
from hidet_core.passes.graph_pass import PASSES
from hidet_core.passes.resolve import RESOLVE_RULES
from hidet_core.plugin.registry import registry
from hidet_cpu.backend import CpuBackend

# (vector bytes, vector registers) of NEON, AVX2 and AVX-512.
VECTOR_UNITS = [(16, 32), (32, 16), (64, 32)]


@contextmanager
def generic_only():
    """Build as if the plugins of schedules were disabled."""
    for hook in PASSES, RESOLVE_RULES, SCHEDULES:
        hook.records()  # a hook is called only once, and must not miss the plugin
    cpu, cuda = (registry().plugins[f"{backend}_schedules"] for backend in ("cpu", "cuda"))
    with mock.patch.object(cpu, "state", "disabled"), mock.patch.object(cuda, "state", "disabled"):
        yield


@contextmanager
def pretend_target(**changes):
    """Build for a target with other vector registers or caches. The C compiler maps any width onto this machine."""
    real = CpuBackend.target
    with mock.patch.object(CpuBackend, "target", lambda self, arch: evolve(real(self, arch), **changes)):
        yield
