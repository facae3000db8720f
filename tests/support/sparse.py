"""Random clouds, and what a sparse network should give on them, from torch's dense convolutions in float64."""

import copy
import itertools

import numpy as np
import torch

from hidet_sparse import SparseTensor, nn


def cloud(count=60, ndim=3, channels=5, side=7, batches=None, seed=0, dtype=torch.int32):
    """Distinct points around the origin, in no order. `batches` lists each one's count."""
    random = np.random.default_rng(seed)
    cells = np.concatenate([random.choice(side**ndim, each, replace=False) for each in batches or [count]])
    coordinates = torch.tensor(np.stack(np.unravel_index(cells, [side] * ndim), 1) - side // 2).to(dtype)
    features = torch.tensor(random.standard_normal((len(cells), channels), np.float32))
    return SparseTensor(features, coordinates, batch_dims=batches and [0, *itertools.accumulate(batches)])


def _correlate(image, weight, dilation):
    """[in, *space] with [out, in, *window]. torch has no conv4d, which is a sum of conv3d."""
    if len(dilation) < 4:
        return getattr(torch.nn.functional, f"conv{len(dilation)}d")(image, weight, dilation=dilation)
    length = image.shape[1] - (weight.shape[2] - 1) * dilation[0]
    slabs = [image[:, k * dilation[0] :][:, :length].transpose(0, 1) for k in range(weight.shape[2])]
    parts = [torch.nn.functional.conv3d(slab, weight[:, :, k], dilation=dilation[1:]) for k, slab in enumerate(slabs)]
    return sum(parts).transpose(0, 1)


def _dense(layer, features, points, outputs, unit):
    if not len(points) or not len(outputs):
        return features.new_zeros(len(outputs), layer.out_channels)
    size, axes = torch.tensor(layer.kernel_size), list(range(layer.ndim))
    weight = layer.kernel.double().reshape(*layer.kernel_size, layer.in_channels, -1).permute(-1, -2, *axes)
    dilation = torch.tensor(layer.dilation) * torch.tensor(unit)
    before = (size // 2 if layer.transposed else (size - 1) // 2) * dilation
    both = torch.cat([points, outputs])
    low, high = both.min(0).values, both.max(0).values
    image = features.new_zeros(*(high - low + 1 + (size - 1) * dilation), layer.in_channels)
    image[tuple((points - low + before).T)] = features
    weight = weight.flip([2 + axis for axis in axes]) if layer.transposed else weight
    return _correlate(image.movedim(-1, 0), weight, dilation.tolist()).movedim(0, -1)[tuple((outputs - low).T)]


def _parts(x, tensor):
    ends = [0, len(x.C)] if x.batch_dims is None else x.batch_dims.tolist()
    return [tensor[first:end] for first, end in itertools.pairwise(ends)]


def expected(model, x):
    """`model(x)` in float64, with each convolution dense and each pool in torch."""
    levels = {x.stride: _parts(x, x.C.long())}

    def convolve(layer, x):
        stride = tuple(a // b if layer.transposed else a * b for a, b in zip(x.stride, layer.stride, strict=True))
        if stride not in levels:
            floored = [points // torch.tensor(stride) * torch.tensor(stride) for points in levels[x.stride]]
            levels[stride] = [points.unique(dim=0) if len(points) else points for points in floored]
        batches = zip(_parts(x, x.F), levels[x.stride], levels[stride], strict=True)
        y = torch.cat([_dense(layer, *batch, stride if layer.transposed else x.stride) for batch in batches])
        ends = None if x.batch_dims is None else [0, *itertools.accumulate(map(len, levels[stride]))]
        y = y if layer.bias is None else y + layer.bias
        return SparseTensor(y, torch.cat(levels[stride]), stride=stride, batch_dims=ends)

    def pool(layer, x):
        fold = {nn.GlobalAvgPool: torch.mean, nn.GlobalMaxPool: torch.amax, nn.GlobalSumPool: torch.sum}[type(layer)]
        return torch.stack([fold(rows, 0) if len(rows) else rows.sum(0) for rows in _parts(x, x.F)])

    clone = copy.deepcopy(model).double()
    for module in clone.modules():
        if isinstance(module, nn.SparseConv | nn.GlobalAvgPool | nn.GlobalMaxPool | nn.GlobalSumPool):
            module.forward = (convolve if isinstance(module, nn.SparseConv) else pool).__get__(module)
    with torch.no_grad():
        return clone(x.with_features(x.F.double()))


def assert_close(found, wanted, tolerance=1e-5):
    """`found` may be the outputs of a compiled network."""
    if isinstance(found, dict):
        found = {name: torch.from_numpy(array) for name, array in found.items()}
        parts = [found.get(f"output_{name}") for name in ("features", "coordinates", "batch_dims")]
        found = (
            found["output"]
            if "output" in found
            else SparseTensor(*parts[:2], stride=wanted.stride, batch_dims=parts[2])
        )
    if isinstance(wanted, SparseTensor):
        assert (found.stride, found.C.tolist()) == (wanted.stride, wanted.C.tolist())
        assert list(map(len, _parts(found, found.C))) == list(map(len, _parts(wanted, wanted.C)))
        found, wanted = found.F, wanted.F
    torch.testing.assert_close(found.detach().double(), wanted, rtol=0, atol=tolerance)


def feeds(x):
    arrays = {"features": x.F.numpy(), "coordinates": x.C.numpy()}
    return arrays if x.batch_dims is None else arrays | {"batch_dims": x.batch_dims.numpy()}


class SmallUNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(nn.SparseConv3d(5, 16, 3), nn.BatchNorm(16), nn.ReLU(inplace=True))
        self.same = nn.SparseConv3d(16, 16, 3)
        self.down = torch.nn.Sequential(nn.SparseConv3d(16, 20, 2, 2, bias=True), nn.LeakyReLU(0.1))
        self.up = torch.nn.Sequential(nn.SparseConv3d(20, 7, 2, 2, transposed=True), nn.ReLU6())
        self.head = torch.nn.Linear(23, 3)
        with torch.no_grad():
            for tensor in (*self.stem[1].parameters(), self.stem[1].running_mean, self.stem[1].running_var):
                tensor.uniform_(0.5, 1.5)
            self.stem[1].running_mean -= 1
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        x = x + self.same(x)
        y = nn.functional.cat([self.up(self.down(x)), x])
        return SparseTensor(self.head(y.F), y.C, stride=y.stride, batch_dims=y.batch_dims)
