"""The GPUs that we build for. Each is a row in a table."""

from hidet_core import HidetValueError, Target, option
from hidet_cuda.driver import absence, driver_version, require_gpu
from hidet_cuda.gpu import Gpu, find_gpu

# The KiB of shared memory that one block may have, and the MiB of second-level cache on a common part.
ARCHITECTURES = {
    "sm_75": (64, 4),
    "sm_80": (163, 40),
    "sm_86": (99, 6),
    "sm_87": (163, 4),
    "sm_89": (99, 48),
    "sm_90": (227, 50),
    "sm_100": (227, 126),
    "sm_120": (99, 64),
}
_TEGRA = 8, 7


def capability(arch: str) -> tuple[int, int]:
    return divmod(int(arch.removeprefix("sm_")), 10)


def _runs(gpu: Gpu, arch: str) -> bool:
    """A cubin runs on its own generation, from its own minor version on. That promise leaves out Tegra."""
    major, minor = capability(arch)
    if _TEGRA in (gpu.capability, (major, minor)):
        return gpu.capability == (major, minor)
    return gpu.capability[0] == major and gpu.capability[1] >= minor


def _own_arch() -> str:
    require_gpu()
    if fitting := [arch for arch in ARCHITECTURES if _runs(find_gpu(), arch)]:
        return fitting[-1]
    return "sm_{}{}".format(*find_gpu().capability)


def find_target(arch: str | None) -> Target:
    """`caches` holds a block's shared memory, and then the second-level cache."""
    name = arch if arch is not None else option.cuda.get_arch() or _own_arch()
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise HidetValueError(f"unknown CUDA architecture {name!r}; expected one of: {', '.join(ARCHITECTURES)}")
    shared, cache = ARCHITECTURES[name]
    return Target(backend="cuda", arch=name, vector_bytes=16, vector_registers=255, caches=(shared << 10, cache << 20))


def lacking(arch: str, toolkit: int, gpu: Gpu | None = None) -> str | None:
    """What this machine lacks to run a cubin for `arch` that was made by the major version `toolkit` of CUDA."""
    if missing := absence():
        return missing
    gpu = gpu or find_gpu()
    if not _runs(gpu, arch):
        return f"a GPU that runs {arch}: its {gpu.name} is " + "sm_{}{}".format(*gpu.capability)
    if driver_version()[0] < toolkit:
        found = "{}.{}".format(*driver_version())
        return f"a driver for CUDA {toolkit}: it has {found}, and needs upgrading or an NVRTC of its own version"
    return None
