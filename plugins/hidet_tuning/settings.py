"""How hard a build searches for schedules."""

from collections.abc import Mapping

from attrs import frozen

from hidet_core.ir.target import Target
from hidet_tuning.samples import Sizes


@frozen
class Search:
    """`budget` is the seconds for one target, if they are limited. `processors` has the model to measure each on."""

    space: int
    budget: float | None
    typical_sizes: list[Sizes]
    processors: Mapping[Target, str]
