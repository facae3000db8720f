"""Ways to steer a build: leave out the schedules, or pretend to be another CPU."""

from contextlib import contextmanager
from unittest import mock

from attrs import evolve

from hidet.testing.building import generic_only as generic_only
from hidet_cpu.backend import CpuBackend
from hidet_cpu.instructions import dot_instructions

# (vector bytes, vector registers) of NEON, AVX2 and AVX-512.
VECTOR_UNITS = [(16, 32), (32, 16), (64, 32)]


@contextmanager
def pretend_target(**changes):
    """Build for a target with other vector registers or caches. The C compiler maps any width onto this machine."""
    real = CpuBackend.target
    if "vector_bytes" in changes:  # assembly is for registers of the real width
        changes.setdefault("dot_instructions", dot_instructions(()))
    with mock.patch.object(CpuBackend, "target", lambda self, arch: evolve(real(self, arch), **changes)):
        yield
