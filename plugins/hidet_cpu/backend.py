"""The back end, as the core sees it."""

from collections.abc import Callable, Sequence

from hidet_core import Backend, KernelCode, Target
from hidet_core.ir import Fusion, float32
from hidet_cpu.architectures import find_target
from hidet_cpu.codegen.kernel import write_kernel
from hidet_cpu.codegen.vectors import is_native
from hidet_cpu.library import CpuLibrary
from hidet_cpu.toolchain import find_compiler, run
from hidet_lang.ir import Function, VectorUnit, lower


class CpuBackend(Backend):
    name = "cpu"

    def target(self, arch: str | None) -> Target:
        return find_target(arch)

    def generate(self, fusion: Fusion, function: Function, target: Target) -> KernelCode:
        unit = VectorUnit(target.lanes(float32), is_native)
        kernel, workspace_bytes = lower(fusion, function, unit)
        source, symbols = write_kernel(kernel, unit)
        return KernelCode(source, symbols, workspace_bytes)

    def compile(self, kernels: Sequence[KernelCode], target: Target, advance: Callable[[int], object]) -> CpuLibrary:
        return CpuLibrary([kernel.code for kernel in kernels], target, advance)

    def diagnose(self) -> dict[str, str]:
        target, compiler = self.target(None), find_compiler()
        self.compile([], target, lambda done: None)  # shows that the compiler takes our flags, and its output loads
        version = run([*compiler, "--version"]).partition("\n")[0]
        return {
            "compiler": f"{compiler[0]} ({version})",
            "architecture": f"{target.arch}, {target.vector_registers} registers of {target.lanes(float32)} floats",
            "caches": ", ".join(f"L{level} {size >> 10} KiB" for level, size in enumerate(target.caches, 1)),
        }
