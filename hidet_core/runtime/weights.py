"""From a model's own weights to the folded and packed ones that its kernels read."""

from collections.abc import Mapping

from attrs import frozen

from hidet_core.runtime.executor import Executor
from hidet_core.runtime.plan import Library, Plan
from hidet_core.runtime.signature import TensorSpec
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import memory_of
from hidet_core.tensor.tensor import Tensor


@frozen
class Preparation:
    """The work on weights alone, compiled with the rest of the graph.

    The inputs of `plan` are the model's weights: `given` has each one's values, or None for a parameter, whose values
    come later. `literals` are the plan's own small constants. Each of `picks` is one of the main plan's weights: a
    literal, or a position among the inputs and then the outputs of `plan`.
    """

    plan: Plan
    given: tuple[Tensor | None, ...]
    literals: tuple[Tensor, ...]
    picks: tuple[int | Tensor, ...]

    @property
    def parameters(self) -> list[TensorSpec]:
        return [spec for spec, x in zip(self.plan.signature.inputs, self.given, strict=True) if x is None]

    def run(self, values: Mapping[str, Tensor], library: Library, device: Device, threads: int) -> list[Tensor]:
        """The main plan's weights, on `device`, given a value for each parameter."""
        named = zip(self.plan.signature.inputs, self.given, strict=True)
        weights = [(values[spec.name] if x is None else x).to(device=device) for spec, x in named]
        literals = [x.to(device=device) for x in self.literals]
        executor = Executor(self.plan, library.launcher(self.plan), literals, memory_of(device), device)
        available = [*weights, *executor.run(weights, threads, lasting=True)]
        picked = [available[pick] if isinstance(pick, int) else pick.to(device=device) for pick in self.picks]
        # Weights that need no work are copied too, or a later write by their owner would reach only those.
        prepared = set(available[len(weights) :])
        return [weight if weight in prepared else weight.copy() for weight in picked]
