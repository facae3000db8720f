"""From a model's own weights to the folded and packed ones that its kernels read."""

from collections.abc import Sequence

from attrs import frozen

from hidet_core.runtime.executor import Executor
from hidet_core.runtime.plan import Library, Plan
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import Memory
from hidet_core.tensor.tensor import Tensor


@frozen
class Preparation:
    """The work on weights alone, compiled with the rest of the graph. It holds no weights itself.

    The inputs of `plan` are the model's weights, and `literals` are its own small constants. Each of `picks` is
    one of the main plan's weights: a literal, or a position among the inputs and then the outputs of `plan`.
    """

    plan: Plan
    literals: tuple[Tensor, ...]
    picks: tuple[int | Tensor, ...]

    def run(
        self, weights: Sequence[Tensor], library: Library, memory: Memory, device: Device, threads: int
    ) -> list[Tensor]:
        executor = Executor(self.plan, library.launcher(self.plan), self.literals, memory, device)
        available = [*weights, *executor.run(weights, threads, lasting=True)]
        picked = [available[pick] if isinstance(pick, int) else pick for pick in self.picks]
        # Weights that need no work are copied too, or a later write by their owner would reach only those.
        prepared = set(available[len(weights) :])
        return [weight if weight in prepared else weight.copy() for weight in picked]
