"""The back end, as the core sees it. A saved file needs none of the code generator, so that is loaded on demand."""

# ruff: noqa: PLC0415

from collections.abc import Callable, Sequence
from typing import Any

from hidet_core import Backend, Binary, CompiledGraph, Device, HidetError, KernelCode, Target
from hidet_core.ir import Fusion
from hidet_cuda.architectures import find_target, lacking
from hidet_cuda.driver import absence, bindings, device_count, driver_version
from hidet_cuda.gpu import find_gpu
from hidet_cuda.graph import CudaGraph
from hidet_cuda.library import CudaLibrary, lacking_for
from hidet_cuda.memory import CudaMemory


class CudaBackend(Backend):
    name = "cuda"
    memory = CudaMemory()

    def target(self, arch: str | None) -> Target:
        bindings("driver")  # without the extra, say so before any work is done
        return find_target(arch)

    def can_run(self, target: Target) -> bool:
        from hidet_cuda.nvrtc import version

        return lacking(target.arch, version()[0]) is None

    def processor(self, target: Target) -> str:
        return find_gpu().name

    def locate(self, device: Device) -> str:
        return find_gpu(device).bus_id

    def generate(self, fusion: Fusion, function: Any, target: Target) -> KernelCode:
        from hidet_cuda.codegen.kernel import generate

        return generate(fusion, function, target)

    def compile(self, kernels: Sequence[KernelCode], target: Target, advance: Callable[[int], object]) -> CudaLibrary:
        from hidet_cuda.nvrtc import compile_kernels

        return compile_kernels([kernel.code for kernel in kernels], target, advance)

    def lacking(self, binary: Binary) -> str | None:
        return lacking_for(binary)

    def load(self, binary: Binary) -> CudaLibrary:
        return CudaLibrary(binary)

    def record(self, graph: CompiledGraph, example: Sequence[Any]) -> CudaGraph:
        return CudaGraph(graph, example)

    def diagnose(self) -> dict[str, str]:
        """A machine with no GPU, or without the extra, is not at fault."""
        from hidet_cuda.nvrtc import version

        try:
            findings = {"compiler": "NVRTC {}.{}".format(*version())}
        except HidetError as error:
            findings = {"compiler": f"none; {error}"}
        if missing := absence():
            return findings | {"running": f"not possible; this machine lacks {missing}"}
        findings["driver"] = "for CUDA {}.{}".format(*driver_version())
        for gpu in map(find_gpu, range(device_count())):
            findings[f"cuda:{gpu.index}"] = f"{gpu.name}, " + "sm_{}{}".format(*gpu.capability)
        return findings
