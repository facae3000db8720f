"""From a model's own weights to the folded and packed ones that its kernels read."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from attrs import frozen

from hidet_core.runtime.executor import Executor
from hidet_core.runtime.plan import Library, Plan
from hidet_core.runtime.signature import TensorSpec
from hidet_core.tensor.device import Device
from hidet_core.tensor.files import file_range
from hidet_core.tensor.storage import memory_of
from hidet_core.tensor.tensor import Tensor

_SMALLEST_BATCH, _MOST_BATCHES = 8 << 20, 16


@frozen
class Origin:
    """How a weight is prepared: a digest of the `work` that is done on these `parameters`, in this order.

    In any two graphs, equal work on equal values gives equal weights.
    """

    work: str
    parameters: tuple[str, ...]


def _needed_for(plan: Plan, outputs: Collection[int]) -> tuple[Plan, set[int]]:
    """The plan with only the steps that these output buffers need, and all the buffers that it uses."""
    pending, steps = set(outputs), []
    for step in reversed(plan.steps):
        reads, writes = step.buffers[: len(step.inputs)], step.buffers[len(step.inputs) :][: len(step.outputs)]
        if not pending.isdisjoint(writes):
            steps.append(step)
            pending = pending.difference(() if step.in_place else writes).union(reads)
    return plan.of_steps(steps[::-1]), {buffer for step in steps for buffer in step.buffers}


def _batches(sizes: Mapping[int, int]) -> list[list[int]]:
    """Runs of buffers of about equal size in bytes."""
    each = max(_SMALLEST_BATCH, sum(sizes.values()) // _MOST_BATCHES)
    ends = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))
    return [list(batch) for _, batch in itertools.groupby(sizes, lambda buffer: ends[buffer] // each)]


def _owned(weight: Tensor, device: Device) -> Tensor:
    """A weight that needs no work is copied too, or a later write by its owner would reach that one and no other."""
    return weight.to(device=device) if file_range(weight) else weight.to(device=device).copy()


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

    def sources(self, values: Mapping[str, Tensor]) -> dict[int, Tensor]:
        """The inputs of `plan` by position, given a value for each parameter."""
        named = enumerate(zip(self.plan.signature.inputs, self.given, strict=True))
        return {i: values[spec.name] if x is None else x for i, (spec, x) in named}

    def run(
        self,
        sources: dict[int, Tensor],
        library: Library,
        device: Device,
        threads: int,
        reuse: Sequence[Tensor | None] = (),
    ) -> list[Tensor]:
        """The main plan's weights on `device`. It makes none that `reuse` has.

        It works in batches, and takes each of `sources` out after its last use. So if nothing else holds them, the
        original weights and the packed ones are never all in memory at once.
        """
        first, memory, specs = len(self.given), memory_of(device), self.plan.signature.outputs
        picks = [pick if x is None else x for pick, x in itertools.zip_longest(self.picks, reuse)]
        sizes = {first + i: int(spec.dtype.nbytes * math.prod(spec.shape)) for i, spec in enumerate(specs)}
        wanted = sorted(sizes.keys() & picks)
        made = dict(zip(wanted, memory.allocate_together([sizes[i] for i in wanted], device), strict=True))
        weights = {i: Tensor(specs[i - first].shape, specs[i - first].dtype, device, made[i]) for i in wanted}
        weights |= {i: _owned(sources[i], device) for i in sources.keys() & picks}
        literals = [x.to(device=device).resident() for x in self.literals]

        def compute(plan: Plan, used: set[int]) -> None:
            blocks = {i: sources[i].to(device=device).resident().storage for i in used & sources.keys()}
            blocks |= {i: made.get(i) or memory.allocate(sizes[i], device) for i in used & sizes.keys()}
            addresses = [block.address if (block := blocks.get(i)) else 0 for i in range(first + len(specs))]
            executor = Executor(plan, library, literals, device)
            executor.run_into(addresses[:first], [], lambda position, _: addresses[first + position], threads)

        batches = [_needed_for(self.plan, batch) for batch in _batches({i: sizes[i] for i in wanted})]
        last_use = {i: number for number, (_, used) in enumerate(batches) for i in used}
        for number, batch in enumerate(batches):
            for i in [i for i in sources if last_use.get(i, -1) < number]:
                del sources[i]
            compute(*batch)
        return [weights[pick] if isinstance(pick, int) else pick.to(device=device) for pick in picks]
