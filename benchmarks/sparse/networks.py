"""The networks that are timed, in hidet_sparse's layers."""

# mypy: disable-error-code="misc"

from itertools import pairwise
from typing import Any

import torch
from torch.nn import Module, ModuleList, Sequential

from hidet_sparse import nn


def _unit(ins: int, outs: int, size: int, stride: int = 1, transposed: bool = False) -> Any:
    return Sequential(
        nn.SparseConv3d(ins, outs, size, stride, transposed=transposed), nn.BatchNorm(outs), nn.ReLU(True)
    )


class Residual(Module):
    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        self.main = Sequential(*_unit(ins, outs, 3), nn.SparseConv3d(outs, outs, 3), nn.BatchNorm(outs))
        self.shortcut = Sequential(*([] if ins == outs else [nn.SparseConv3d(ins, outs, 1), nn.BatchNorm(outs)]))
        self.relu = nn.ReLU(True)

    def forward(self, x: Any) -> Any:
        return self.relu(self.main(x) + self.shortcut(x))


class SparseResUNet42(Module):
    """It takes 4 channels, and gives 96 at the same points."""

    join = staticmethod(nn.functional.cat)

    def __init__(self) -> None:
        super().__init__()
        down, up = [32, 32, 64, 128, 256], [256, 256, 128, 96, 96]
        self.stem = Sequential(*_unit(4, 32, 3), *_unit(32, 32, 3))
        self.encoders = ModuleList(
            Sequential(*_unit(ins, ins, 2, 2), Residual(ins, outs), Residual(outs, outs))
            for ins, outs in pairwise(down)
        )
        self.ups = ModuleList(_unit(ins, outs, 2, 2, transposed=True) for ins, outs in pairwise(up))
        self.decoders = ModuleList(
            Sequential(Residual(outs + skip, outs), Residual(outs, outs))
            for outs, skip in zip(up[1:], down[-2::-1], strict=True)
        )

    def forward(self, x: Any) -> Any:
        skips = [self.stem(x)]
        for encoder in self.encoders:
            skips.append(encoder(skips[-1]))
        y = skips.pop()
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            y = decoder(self.join([up(y), skips.pop()]))
        return y


def network(name: str) -> Any:
    """The "layer" or the "unet", with the same weights every time. They keep the activations near 1."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = nn.SparseConv3d(64, 64, 3) if name == "layer" else SparseResUNet42()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm):
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.1, 0.2)
                module.weight.uniform_(0.8, 1.2)
                module.bias.normal_(0, 0.1)
    return model.eval()
