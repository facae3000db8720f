"""Freezing: weights become constants, which are folded and packed once, and shared by all the graphs of a model."""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from hidet_core import CompiledGraph, HidetValueError, Tensor, TensorSpec, asarray

# `CompiledGraph.run_into`, or its replay as a CUDA graph.
Run: TypeAlias = Callable[..., None]

# The operators that gain from constant operands, and the position of the one that is an activation.
_LAYERS = {"mm": 0, "addmm": 1, "convolution": 0, "native_batch_norm": 0, "cudnn_batch_norm": 0}
_LAYERS |= {"_native_batch_norm_legit_no_training": 0, "_batch_norm_no_update": 0}

# Prepared weights, by the work that made them and the memory that they were made from. The bindings own them.
_prepared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
_everywhere: "weakref.WeakSet[FrozenWeights]" = weakref.WeakSet()


def serving_as_weights(nodes: Sequence[Node], parameters: Collection[Node], buffers: Collection[Node]) -> set[Node]:
    """The `buffers` of an ATen graph that are nothing but weights of layers, as batch-norm statistics are.

    Any other buffer may hold state, such as a KV cache, and gains little from being a constant.
    """
    constant, weights = {*parameters, *buffers}, set()
    for node in nodes:
        if node.op == "call_function" and constant.issuperset(node.all_input_nodes):
            constant.add(node)

    def takes_as_weight(user: Node, node: Node) -> bool:
        activation = _LAYERS.get(getattr(user.target, "_opname", ""))
        return user in weights or (activation is not None and user.args[activation] is not node)

    for node in reversed(nodes):
        if node in constant and all(takes_as_weight(user, node) for user in node.users):
            weights.add(node)
    return weights.intersection(buffers)


def require_data(tensors: Sequence[Any]) -> None:
    """Offloading libraries free a weight by resizing its storage. It keeps its shape, so Dynamo's guards still pass."""
    for tensor in tensors:
        if tensor.numel() and not tensor.untyped_storage().data_ptr():
            raise HidetValueError(f"a tensor of shape {list(tensor.shape)} has no data; its storage has been freed")


def _places(tensors: Sequence[Any]) -> tuple[int, ...]:
    """Their storage objects and offsets. Not their data's addresses, which `share_memory` frees for others."""
    with torch._C.DisableTorchFunctionSubclass():  # a stolen weight would refuse
        return *map(id, map(torch.Tensor.untyped_storage, tensors)), *map(torch.Tensor.storage_offset, tensors)


def _identity(tensor: Any) -> Hashable:
    """A dead reference equals no other, so memory that is used again is not mistaken for its earlier owner's."""
    return weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.stride()


def _in_place(tensor: Any, spec: TensorSpec) -> Any:
    """A safetensors file may map weights at odd addresses. Kernels can read those, but `asarray` would copy them."""
    if tensor.data_ptr() % spec.dtype.nbytes == 0 or not tensor.is_contiguous():
        return tensor
    raw = asarray(tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8))
    return Tensor(spec.shape, spec.dtype, raw.device, raw.storage)


class FrozenWeights:
    """One binding of a build for each set of tensors that it meets, such as each instance of a class.

    A set is known by its storages. Its binding ends when any of them is freed, so the packed copy does not
    outlive the model. `runner` says how a binding is run.
    """

    def __init__(self, build: CompiledGraph, names: Sequence[str], runner: Callable[[CompiledGraph], Run]) -> None:
        self._build, self._names, self._runner = build, names, runner
        self._bindings: dict[tuple[int, ...], tuple[Run, list[object]]] = {}
        _everywhere.add(self)

    def bound(self, tensors: Sequence[Any]) -> Run:
        """What runs the build with the values that `tensors` had when they were first packed."""
        if binding := self._bindings.get(_places(tensors)):
            return binding[0]
        require_data(tensors)
        values = dict(zip(self._names, tensors, strict=True))
        keys = [
            origin and (origin.work, *(_identity(values[name]) for name in origin.parameters))
            for origin in self._build.weight_origins
        ]
        values = {spec.name: _in_place(values[spec.name], spec) for spec in self._build.parameters}
        compiled = self._build.bind(values, reuse=list(map(_prepared.get, keys)))
        _prepared.update((key, weight) for key, weight in zip(keys, compiled.weights, strict=True) if key)
        return self._remember(tensors, self._runner(compiled))

    def _remember(self, tensors: Sequence[Any], run: Run) -> Run:
        key, owner = _places(tensors), weakref.ref(self)

        def forget(_: object) -> None:
            if (weights := owner()) is not None:
                weights._bindings.pop(key, None)

        with torch._C.DisableTorchFunctionSubclass():
            self._bindings[key] = run, [weakref.ref(tensor.untyped_storage(), forget) for tensor in tensors]
        return run

    def pin(self, tensors: Sequence[Any], run: Run) -> None:
        """Keep `run` for as long as `tensors` live. Their values have been stolen, so they cannot be read again."""
        _everywhere.discard(self)
        self._bindings.clear()
        self._remember(tensors, run)


def thaw() -> None:
    """Drop every packed copy that can be made again."""
    _prepared.clear()
    for weights in list(_everywhere):
        weights._bindings.clear()
