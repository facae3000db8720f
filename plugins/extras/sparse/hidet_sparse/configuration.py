"""The settings of all the convolutions in a network."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from attrs import asdict

from hidet_core import HidetTypeError, HidetValueError
from hidet_sparse.cache import KernelMapCache
from hidet_sparse.knobs import Knobs
from hidet_sparse.nn.convolution import SparseConv

Module = TypeVar("Module")

FORMAT, VERSION = "hidet_sparse tuning", 1
_ENVELOPE = {"format", "version", "device", "layers"}


def convolutions(module: Any) -> list[SparseConv]:
    if not isinstance(module, torch.nn.Module):
        raise HidetTypeError(f"expected a torch module, not {type(module).__name__}")
    return [each for each in module.modules() if isinstance(each, SparseConv)]


def set_kernel_map_cache(module: Module, cache: KernelMapCache | None) -> Module:
    """Give `cache`, and so its layout, to every convolution in `module`. None takes it away."""
    if not isinstance(cache, KernelMapCache | None):
        raise HidetTypeError(f"the cache must be a KernelMapCache, not {type(cache).__name__}")
    layers = convolutions(module)
    for layer in layers:
        if cache is not None and cache.ndim != layer.ndim:
            raise HidetValueError(f"the KernelMapCache is for {cache.ndim} dimensions, and {layer} for {layer.ndim}")
    for layer in layers:
        layer._cache = cache
    return module


def _shape(layer: SparseConv) -> dict[str, Any]:
    lists = {name: list(getattr(layer, name)) for name in ("kernel_size", "stride", "dilation")}
    return {name: getattr(layer, name) for name in ("in_channels", "out_channels", "transposed")} | lists


def _tunable_children(module: Any) -> dict[str, Any]:
    return {name: child for name, child in module.named_children() if convolutions(child)}


def dump_tunable_config(module: Any) -> dict[str, Any]:
    """Each convolution's shape and knobs, nested by the names of the children that lead to it. It is JSON data."""
    if convolutions(module) and isinstance(module, SparseConv):
        return {"shape": _shape(module), "knobs": asdict(module._knobs)}
    return {name: dump_tunable_config(child) for name, child in _tunable_children(module).items()}


def _matched(module: Any, config: Any, path: str) -> Iterator[tuple[SparseConv, Knobs]]:
    is_layer, where = isinstance(module, SparseConv), repr(path) if path else "the model"
    children = _tunable_children(module)
    expected = ["shape", "knobs"] if is_layer else list(children)
    if not isinstance(config, Mapping) or set(config) != set(expected):
        found = list(config) if isinstance(config, Mapping) else f"a {type(config).__name__}"
        raise HidetValueError(f"the config does not fit {where}, which needs the entries {expected}, not {found}")
    if not is_layer:
        for name, child in children.items():
            yield from _matched(child, config[name], f"{path}.{name}" if path else name)
    elif config["shape"] != _shape(module):
        raise HidetValueError(f"the config does not fit {where}, which is {_shape(module)}, not {config['shape']}")
    else:
        yield module, Knobs.read(config["knobs"], where)


def is_tuning_file(config: Any) -> bool:
    return isinstance(config, Mapping) and config.get("format") == FORMAT


def load_tunable_config(module: Module, config: Mapping[str, Any]) -> Module:
    """Set the knobs from what `dump_tunable_config` gave or `autotune` wrote. Unless all of it fits, none is set."""
    convolutions(module)
    if is_tuning_file(config):
        if config.get("version") != VERSION:
            raise HidetValueError(f"the tuning has the version {config.get('version')!r}, and only {VERSION} is known")
        if set(config) != _ENVELOPE:
            raise HidetValueError(f"a tuning must have the entries {sorted(_ENVELOPE)}, not {list(config)}")
        config = config["layers"]
    for layer, knobs in list(_matched(module, config, "")):
        layer._knobs = knobs
    return module
