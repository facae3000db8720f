"""Measure each layer's knobs on the inputs that it gets from the user's data."""

import functools
import json
import os
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from attrs import evolve

from hidet_core import HidetTypeError, HidetValueError, find_backend, option
from hidet_core.runtime import replacing
from hidet_sparse.cache import KernelMapCache, find_cloud
from hidet_sparse.configuration import (
    FORMAT,
    VERSION,
    Module,
    convolutions,
    dump_tunable_config,
    is_tuning_file,
    load_tunable_config,
    set_kernel_map_cache,
)
from hidet_sparse.knobs import CANDIDATES, Knobs
from hidet_sparse.nn.convolution import SparseConv
from hidet_sparse.tensor import SparseTensor
from hidet_tuning import interleaved

_ROUNDS = 3
# A candidate must beat the default by more than the noise.
_MARGIN = 0.98


def _device_names(device: Any) -> list[str]:
    """What a file for this device calls it. The first is written; on Arm, files may also have the second."""
    if device.type == "cuda":
        return [f"cuda: {torch.cuda.get_device_name(device)}"]
    backend = find_backend("cpu")
    names = backend.processor(backend.target(None)), platform.processor()
    return [f"cpu: {platform.machine()} {name}, {option.get_num_threads()} threads" for name in names]


def best_knobs(seconds: Callable[[Knobs], float], candidates: Mapping[str, Sequence[Any]]) -> Knobs:
    """The knobs act on separate kernels, so each is chosen in turn. Its values are timed in interleaved rounds."""
    best = Knobs()
    for name, values in candidates.items():
        settings = [evolve(best, **{name: value}) for value in values]
        rounds = interleaved(seconds, settings, 1 + _ROUNDS)  # the first round compiles the kernels
        times = {knobs: statistics.median(own[1:]) for knobs, own in zip(settings, rounds, strict=True)}
        fastest = min(settings, key=times.__getitem__)
        best = fastest if times[fastest] < _MARGIN * times[best] else best
    return best


def _seconds(layer: SparseConv, inputs: Sequence[SparseTensor], knobs: Knobs) -> float:
    def now() -> float:
        if layer.kernel.is_cuda:
            torch.cuda.synchronize(layer.kernel.device)
        return time.perf_counter()

    before, layer._knobs, start = layer._knobs, knobs, now()
    try:
        for x in inputs:
            SparseConv.forward(layer, x)
    finally:
        layer._knobs = before
    return now() - start


def _inputs_of_layers(model: Any, data: Sequence[SparseTensor]) -> dict[SparseConv, list[SparseTensor]]:
    """Each keeps its cloud, so that timing a layer builds no map."""
    seen: dict[SparseConv, list[SparseTensor]] = defaultdict(list)

    def keep(layer: SparseConv, args: tuple[Any, ...], kwargs: dict[str, Any], output: SparseTensor) -> None:
        (given,) = *args, *kwargs.values()
        x = given.with_features(given.F)
        x._cloud = find_cloud(x, layer._cache)
        seen[layer].append(x)

    with ExitStack() as undo:
        for layer in convolutions(model):
            undo.enter_context(layer.register_forward_hook(keep, with_kwargs=True))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()  # or batch norms would learn from the samples
        for x in data:
            model(x)
    return seen


def _loaded(model: Any, path: Path, devices: Sequence[str]) -> bool:
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return False
    except OSError as error:
        raise HidetValueError(f"cannot read the tuning {path}: {error.strerror}") from None
    except ValueError:
        return False
    if is_tuning_file(record) and record.get("device") in devices:
        with suppress(HidetValueError):
            load_tunable_config(model, record)
            return True
    return False


def _write(record: Mapping[str, Any], path: Path) -> None:
    with suppress(OSError):  # then `replacing` says what is wrong
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(record, indent=1).encode() + b"\n")


def autotune(
    model: Module,
    model_cache: KernelMapCache,
    data: SparseTensor | Iterable[SparseTensor],
    cache_path: str | os.PathLike[str] | None = None,
) -> Module:
    """Give `model_cache` to the model, and set each convolution's knobs to what is fastest on `data`.

    The JSON file at `cache_path` is loaded instead, if it is for this model and device; otherwise it is written anew.
    """
    if not isinstance(model_cache, KernelMapCache):
        raise HidetTypeError(f"model_cache must be a KernelMapCache, not {type(model_cache).__name__}")
    set_kernel_map_cache(model, model_cache)
    devices = _device_names(model_cache.device)
    if cache_path is not None and _loaded(model, Path(cache_path), devices):
        return model
    samples: list[Any] = list(data) if isinstance(data, Iterable) else [data]
    if not all(isinstance(x, SparseTensor) for x in samples):
        raise HidetTypeError("the data must be a SparseTensor, or an iterable of them")
    if not samples:
        raise HidetValueError("autotune needs at least one SparseTensor to measure on")
    with torch.no_grad():
        for layer, inputs in _inputs_of_layers(model, samples).items():
            layer._knobs = best_knobs(functools.partial(_seconds, layer, inputs), CANDIDATES[model_cache.device.type])
    model_cache.reset()
    if cache_path is not None:
        record = {"format": FORMAT, "version": VERSION, "device": devices[0], "layers": dump_tunable_config(model)}
        _write(record, Path(cache_path))
    return model
