"""DTensors as weights. AOTAutograd hands a graph only this rank's shard of each, as a plain tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch.utils.weak import WeakIdKeyDictionary

_SHARD = "_local_tensor"
_versions = WeakIdKeyDictionary()


def is_sharded(value: Any) -> bool:
    return hasattr(value, _SHARD)


def is_shard(origin: Any) -> bool:
    """Whether an input of the ATen graph is the shard of one of Dynamo's."""
    is_inner = isinstance(origin, SubclassGetAttrAOTInput) and isinstance(origin.base, PlainAOTInput)
    return is_inner and origin.attr == _SHARD


def following_updates(run: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    """`run`, whose weights at `positions` are DTensors. torch counts an update on those, so tell their shards."""
    if not positions:
        return run

    def following(*arguments: Any) -> Any:
        for weight in map(arguments.__getitem__, positions):
            if not weight.is_inference() and _versions.get(weight) != (version := weight._version):
                _versions[weight] = version
                torch.autograd.graph.increment_version(getattr(weight, _SHARD))
        return run(*arguments)

    return following
