"""The ways to run a network. Each call starts from coordinates, and so builds all its kernel maps."""

# ruff: noqa: PLC0415 - each engine runs in a process of its own

import copy
import importlib.metadata
from functools import partial
from typing import Any

import numpy as np

from benchmarks.engines import Arrays, Engine, Job, Loader, Session
from benchmarks.sparse.scans import extent


def _network(job: Job) -> Any:
    import torch

    import hidet

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    hidet.option.num_threads(job.threads)
    assert job.module is not None
    return job.module()


def _compiled(job: Job) -> Loader:
    import hidet

    def load() -> Session:
        graph = hidet.load_compiled_graph(job.path, job.threads)
        return Session(hidet.__version__, lambda feeds: {"y": graph.run(feeds)["output_features"]})

    return load


def _modules(job: Job) -> Loader:
    import torch

    import hidet
    from hidet_sparse import SparseTensor

    model = _network(job)

    def run(feeds: Arrays) -> Arrays:
        return {"y": model(SparseTensor(*map(torch.from_numpy, feeds.values()))).F.numpy()}

    return partial(Session, hidet.__version__, run)


def _in_spconv(ours: Any, scale: dict[Any, int]) -> Any:
    """A module with spconv's layers in place of ours. `scale` has the finer of each convolution's two strides."""
    import spconv.pytorch as spconv
    import torch

    from hidet_sparse import nn

    if isinstance(ours, nn.SparseConv):
        size, sizes = ours.kernel_size[0], (ours.in_channels, ours.out_channels, ours.kernel_size)
        strided = partial(spconv.SparseConv3d, stride=ours.stride)
        kind = spconv.SparseInverseConv3d if ours.transposed else strided if ours.stride[0] > 1 else spconv.SubMConv3d
        layer = kind(*sizes, bias=False, indice_key=f"size {size} at {scale[ours]}")
        # It keeps [out, *window, in], except that it reads a pointwise layer's memory as [in, out].
        layer.weight.copy_((ours.kernel if size == 1 else ours.kernel.permute(2, 0, 1)).reshape(layer.weight.shape))
        return layer
    if isinstance(ours, nn.BatchNorm):
        norm = torch.nn.BatchNorm1d(ours.num_features)
        norm.load_state_dict(ours.state_dict())
        return spconv.SparseSequential(norm)
    if isinstance(ours, nn.ReLU):
        return spconv.SparseSequential(torch.nn.ReLU(ours.inplace))
    clone = copy.copy(ours)
    clone._modules = {name: _in_spconv(child, scale) for name, child in ours.named_children()}
    clone.join = lambda pair: pair[0].replace_feature(torch.cat([x.features for x in pair], 1))
    return clone


def _spconv(job: Job) -> Loader:
    import spconv.pytorch as spconv
    import torch

    from hidet_sparse import nn

    ours, scale, stride = _network(job), {}, 1
    for layer in _running_order(ours):
        if isinstance(layer, nn.SparseConv):
            after = stride // layer.stride[0] if layer.transposed else stride * layer.stride[0]
            scale[layer], stride = min(stride, after), after
    model, known = _in_spconv(ours, scale).eval(), list[Any]()

    def run(feeds: Arrays) -> Arrays:
        if not known:  # its own form of the coordinates is made once, in a call that is not timed
            known.extend(
                [torch.from_numpy(np.pad(feeds["coordinates"], [(0, 0), (1, 0)])), extent(feeds["coordinates"])]
            )
        return {"y": model(spconv.SparseConvTensor(torch.from_numpy(feeds["features"]), *known, 1)).features.numpy()}

    return partial(Session, importlib.metadata.version("spconv"), run)


def _running_order(model: Any) -> list[Any]:
    if not hasattr(model, "decoders"):
        return list(model.modules())
    parts = [
        model.stem,
        *model.encoders,
        *(part for pair in zip(model.ups, model.decoders, strict=True) for part in pair),
    ]
    return [layer for part in parts for layer in part.modules()]


COMPILED = Engine("compiled", _compiled)
MODULES = Engine("modules", _modules)
SPCONV = Engine("spconv", _spconv)
