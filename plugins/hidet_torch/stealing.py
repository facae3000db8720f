"""Free torch's copy of a weight.

Dynamo guards a weight's sizes and strides, so those stay, over a storage of no bytes. torch's kernels would read past
its end, so the tensor also takes on a class that refuses them. That happens while the graph is compiled, before Dynamo
writes the guards, which then expect the new class.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from hidet_core import HidetValueError
from hidet_torch.region import Region, argument_names

_HARMLESS = {
    *("dim", "ndimension", "size", "stride", "numel", "nelement", "storage_offset", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "is_neg", "has_names"),
    *("requires_grad_", "__len__", "__hash__", "__dir__", "__get__", "__set__"),
}
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}


def _name(function: Any) -> str:
    """A property's getter stands for the property, if that shows the values."""
    owner = getattr(getattr(function, "__self__", None), "__name__", "")
    return owner if owner in _VIEWS else getattr(function, "__name__", "")


def _refuse(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if _name(function) not in _HARMLESS:
        raise HidetValueError(
            f"{_name(function)} needs a weight that steal_weights has freed; "
            "load the model again, and leave that setting off if it is to be used in any other way"
        )
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **(kwargs or {}))


def _hollow_out(weights: Collection[torch.Tensor]) -> None:
    """Each call makes classes of its own, so that Dynamo's guards tell one such instance from another."""
    members = {
        "__torch_function__": classmethod(_refuse),
        "__repr__": lambda self: f"<a weight of shape {list(self.shape)}, freed by steal_weights>",
    }
    classes = {base: type(f"Stolen{base.__name__}", (base,), members) for base in set(map(type, weights))}
    for weight in weights:
        with torch.inference_mode(weight.is_inference()):
            hollow = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
            weight.data = hollow
            hollow.untyped_storage().resize_(0)
        weight.__class__ = classes[type(weight)]


def steal_weights(steps: Sequence[Region | Node], given: Mapping[str, Any]) -> None:
    """Pack the frozen weights now, and free those that the steps read in no other way. `given` has the inputs."""
    regions = [step for step in steps if isinstance(step, Region) and set(step.record["weights"]) <= given.keys()]
    needed = {operand.name for step in steps if isinstance(step, Node) for operand in step.all_input_nodes}
    for step in (step for step in steps if isinstance(step, Region)):
        needed |= set(argument_names(step.record)) - set(step.record["weights"] if step in regions else ())
    weights = {region: [given[name] for name in region.record["weights"]] for region in regions}
    runs = {region: region.weights.bound(tensors) for region, tensors in weights.items() if region.build.parameters}
    _hollow_out({given[name] for region in regions for name in region.record["weights"] if name not in needed})
    for region, run in runs.items():
        region.weights.pin(weights[region], run)
