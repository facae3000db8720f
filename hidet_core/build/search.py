"""How hard a build searches for schedules."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from attrs import frozen

from hidet_core.build.backend import Backend
from hidet_core.build.tuning.probes import Sizes, typical
from hidet_core.errors import HidetValueError, UnsupportedError
from hidet_core.ir.target import Target
from hidet_core.plugin.option import LOCAL, get_executor, get_tuning_budget
from hidet_core.runtime.signature import Signature
from hidet_core.tensor.device import Device

TypicalSizes: TypeAlias = Mapping[str, int] | Sequence[Mapping[str, int]]

_REMEDY = "pass space=1 or 2, or call hidet.option.search_space"


@frozen
class Search:
    """`budget` is the seconds for one target, if they are limited. `processors` has the model to measure each on."""

    space: int
    budget: float | None
    typical_sizes: list[Sizes]
    processors: Mapping[Target, str]


def plan_search(
    space: int,
    typical_sizes: TypicalSizes | None,
    signature: Signature,
    configs: Mapping[str, Any],
    backend: Backend,
    targets: list[Target],
    device: Device,
    names_arch: bool,
) -> Search | None:
    """None for the default schedules. What cannot take effect is refused here, before any time is spent."""
    if space == 0:
        if configs.get("parallel_k") == "search":
            raise HidetValueError(f"set_parallel_k(search=True) needs the tuner, and the search space is 0; {_REMEDY}")
        if typical_sizes is not None:
            raise HidetValueError(f"typical_sizes are for the tuner, and the search space is 0; {_REMEDY}")
        return None
    if get_executor() == LOCAL and (foreign := [target.arch for target in targets if not backend.can_run(target)]):
        raise UnsupportedError(
            f"tuning runs the kernels, and this machine cannot run {foreign[0]}; tune on one that can, or use space 0"
        )
    budget, sizes = get_tuning_budget(), [] if typical_sizes is None else typical(signature, typical_sizes)

    from hidet_core.build.tuning.fleet import open_fleet  # noqa: PLC0415 - most builds never need it

    processors = {}
    for target in targets:
        is_for_this_machine = not names_arch and backend.can_run(target)
        with open_fleet(target, device, backend.processor(target) if is_for_this_machine else None) as fleet:
            processors[target] = fleet.processor
    return Search(space, budget and budget / len(targets), sizes, processors)
