"""From a model's own weights to the folded and packed ones that its kernels read."""

import math
from collections.abc import Collection, Mapping, Sequence

from attrs import frozen

from hidet_core.runtime.executor import Executor
from hidet_core.runtime.plan import Library, Plan
from hidet_core.runtime.signature import TensorSpec
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import memory_of
from hidet_core.tensor.tensor import Tensor


@frozen
class Origin:
    """How a weight is prepared: a digest of the `work` that is done on these `parameters`, in this order.

    In any two graphs, equal work on equal values gives equal weights.
    """

    work: str
    parameters: tuple[str, ...]


def _needed_for(plan: Plan, outputs: Collection[int]) -> tuple[Plan, set[int]]:
    """The plan with only the steps that these outputs need, and all the buffers that it uses. It is straight-line."""
    first = len(plan.signature.inputs)
    pending, steps = {first + position for position in outputs}, []
    for step in reversed(plan.steps):
        reads, writes = step.buffers[: len(step.inputs)], step.buffers[len(step.inputs) :][: len(step.outputs)]
        if not pending.isdisjoint(writes):
            steps.append(step)
            pending = pending.difference(() if step.in_place else writes).union(reads)
    return plan.of_steps(steps[::-1]), {buffer for step in steps for buffer in step.buffers}


@frozen
class Preparation:
    """The work on weights alone, compiled with the rest of the graph.

    The inputs of `plan` are the model's weights: `given` has each one's values, or None for a parameter, whose values
    come later. `literals` are the plan's own small constants. Each of `picks` is one of the main plan's weights: a
    literal, or a position among the inputs and then the outputs of `plan`.
    `origins` has that of each pick, where it is known.
    """

    plan: Plan
    given: tuple[Tensor | None, ...]
    literals: tuple[Tensor, ...]
    picks: tuple[int | Tensor, ...]
    origins: tuple[Origin | None, ...]

    @property
    def parameters(self) -> list[TensorSpec]:
        return [spec for spec, x in zip(self.plan.signature.inputs, self.given, strict=True) if x is None]

    def run(
        self,
        values: Mapping[str, Tensor],
        library: Library,
        device: Device,
        threads: int,
        reuse: Sequence[Tensor | None] = (),
    ) -> list[Tensor]:
        """The main plan's weights on `device`, given a value for each parameter. It makes none that `reuse` has."""
        named = zip(self.plan.signature.inputs, self.given, strict=True)
        sources = [values[spec.name] if x is None else x for spec, x in named]
        picks = [
            pick if x is None else x for pick, x in zip(self.picks, reuse or [None] * len(self.picks), strict=True)
        ]
        wanted = [pick - len(sources) for pick in picks if isinstance(pick, int) and pick >= len(sources)]
        outputs = self.compute(sorted(set(wanted)), sources, library, device, threads)

        def weight(pick: int | Tensor) -> Tensor:
            if not isinstance(pick, int):
                return pick.to(device=device)
            # Weights that need no work are copied too, or a later write by their owner would reach only those.
            return sources[pick].to(device=device).copy() if pick < len(sources) else outputs[pick - len(sources)]

        return list(map(weight, picks))

    def compute(
        self, wanted: Sequence[int], sources: Sequence[Tensor], library: Library, device: Device, threads: int
    ) -> dict[int, Tensor]:
        """The outputs of `plan` at the positions `wanted`, in one block. It reads only the `sources` that they need."""
        (plan, used), memory = _needed_for(self.plan, wanted), memory_of(device)
        specs = plan.signature.outputs
        sizes = [int(spec.dtype.nbytes * math.prod(spec.shape)) for spec in specs]
        kept = dict(zip(wanted, memory.allocate_together([sizes[i] for i in wanted], device), strict=True))
        inputs = [x.to(device=device).resident().storage if i in used else None for i, x in enumerate(sources)]
        outputs = [
            kept.get(i) or memory.allocate(nbytes if len(sources) + i in used else 0, device)
            for i, nbytes in enumerate(sizes)
        ]
        executor = Executor(plan, library, [x.to(device=device) for x in self.literals], device)
        executor.run_into([x.address if x else 0 for x in inputs], [], lambda i, _: outputs[i].address, threads)
        return {i: Tensor(specs[i].shape, specs[i].dtype, device, storage) for i, storage in kept.items()}
