"""A region at run time: one built graph, called on torch tensors."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from hidet_core import CompiledGraph, Storage, Tensor, UnsupportedError, asarray, load_compiled_graph
from hidet_torch.weights import Run, Weights

# No more than the captures that a CUDA graph keeps.
_RECENT_CALLS = 16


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


def _storage(tensor: Tensor) -> Storage:
    assert tensor.storage is not None
    return tensor.storage


def _unowned(tensor: Tensor) -> Tensor:
    """If a capture kept a temporary alive, the next would be at a new address, and be captured in its turn."""
    held = _storage(tensor)
    return Tensor(tensor.shape, tensor.dtype, tensor.device, Storage(held.device, held.address, held.nbytes, None))


class _Replay:
    """Runs a binding as a CUDA graph.

    A capture holds for one set of shapes and of donated addresses, and costs more than a run. So it is made only for
    a call that is like a recent one: a cache that grows at every step is never captured.
    """

    def __init__(self, compiled: CompiledGraph) -> None:
        self._compiled, self._donated = compiled, list(compiled.graph_execution.donated.values())
        self._recent: deque[object] = deque(maxlen=_RECENT_CALLS)
        self._replay: Run | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        key = [x.shape for x in inputs], [_storage(inputs[position]).address for position in self._donated]
        if key not in self._recent:
            self._recent.append(key)
            return self._compiled.run_async(inputs)
        inputs = [_unowned(x) if position in self._donated else x for position, x in enumerate(inputs)]
        if self._replay is None:
            try:
                self._replay = self._compiled.cuda_graph(*inputs).run_async
            except UnsupportedError:  # it has a program, or its device cannot record
                self._replay = self._compiled.run_async
        return self._replay(inputs)


class Region:
    """Takes the values of `argument_names`, and gives those of the record's outputs."""

    def __init__(self, record: RegionRecord, folder: Path, use_cuda_graph: bool) -> None:
        self.record = record
        self.build = load_compiled_graph(folder / record["file"])
        replays = use_cuda_graph and self.build.device.kind != "cpu"
        self.weights = Weights(self.build, record["weights"], _Replay if replays else lambda bound: bound.run_async)
        self._orders = [order for _, order in record["inputs"]]
        self._first_weight = len(record["inputs"]) + len(record["sizes"])

    def __call__(self, *arguments: Any) -> list[Any]:
        record = self.record
        run = self.weights.bound(arguments[self._first_weight :])
        given = [x if order is None else x.permute(order) for x, order in zip(arguments, self._orders, strict=False)]
        written = {position: given[position] for position in record["donated"]}
        for position, x in written.items():
            given[position] = x.contiguous()
        inputs = list(map(asarray, given))
        if record["sizes"]:
            sources = zip(arguments[len(given) :], record["sizes"], strict=False)
            sizes = [abs(x) if axis is None else x.shape[axis] for x, (_, axis) in sources]
            inputs.append(asarray(np.empty([0, *sizes], bool), device=self.build.device))

        results = zip(run(inputs), record["outputs"], strict=False)  # the donated ones and a token come last
        outputs = [y.torch() if order is None else y.torch().permute(order) for y, (_, order) in results]
        for position, x in written.items():
            if _storage(inputs[position]).address != x.data_ptr() and x.numel():  # it is strided or misaligned
                x.detach().copy_(inputs[position].torch())
        return outputs
