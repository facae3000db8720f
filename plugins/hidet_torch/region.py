"""A region at run time: one built graph, called on torch tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from hidet_core import asarray, load_compiled_graph
from hidet_torch.weights import Weights


class RegionRecord(TypedDict):
    """How the build in `file` meets the ATen graph, whose nodes it names. It is stored as JSON.

    A tensor crosses with its axes in memory order, so that one that is only permuted needs no copy: each of `inputs`
    and `outputs` has the permutation to apply on the way, or None. `sizes` are the numbers that no input's shape tells:
    an integer's node and None, or a tensor's node and an axis. `donated` places the inputs that it writes to.
    """

    file: str
    inputs: list[tuple[str, Sequence[int] | None]]
    sizes: list[tuple[str, int | None]]
    weights: list[str]
    outputs: list[tuple[str, Sequence[int] | None]]
    donated: list[int]


def argument_names(record: RegionRecord) -> list[str]:
    return [*(name for name, _ in record["inputs"]), *(name for name, _ in record["sizes"]), *record["weights"]]


class Region:
    """Takes the values of `argument_names`, and gives those of the record's outputs."""

    def __init__(self, record: RegionRecord, folder: Path) -> None:
        self.record = record
        self.build = load_compiled_graph(folder / record["file"])
        self.weights = Weights(self.build, record["weights"])
        self._orders = [order for _, order in record["inputs"]]
        self._first_weight = len(record["inputs"]) + len(record["sizes"])

    def __call__(self, *arguments: Any) -> list[Any]:
        record = self.record
        compiled = self.weights.bound(arguments[self._first_weight :])
        given = [x if order is None else x.permute(order) for x, order in zip(arguments, self._orders, strict=False)]
        strided = {position: given[position] for position in record["donated"] if not given[position].is_contiguous()}
        for position, x in strided.items():
            given[position] = x.contiguous()
        inputs = list(map(asarray, given))
        if record["sizes"]:
            sources = zip(arguments[len(given) :], record["sizes"], strict=False)
            sizes = [abs(x) if axis is None else x.shape[axis] for x, (_, axis) in sources]
            inputs.append(asarray(np.empty([0, *sizes], bool), device=compiled.device))

        results = zip(compiled.run_async(inputs), record["outputs"], strict=False)  # the donated ones come last
        outputs = [y.torch() if order is None else y.torch().permute(order) for y, (_, order) in results]
        for position, x in strided.items():
            x.detach().copy_(given[position])
        return outputs
