"""Setting a network up: its cache, its kernels' offsets and its tuning."""

from hidet_sparse.configuration import dump_tunable_config, load_tunable_config, set_kernel_map_cache
from hidet_sparse.offsets import as_tuple, generate_kernel_offsets
from hidet_sparse.tuning import autotune

__all__ = [
    "as_tuple",
    "autotune",
    "dump_tunable_config",
    "generate_kernel_offsets",
    "load_tunable_config",
    "set_kernel_map_cache",
]
