"""A measurement and its result. Both are plain data, so that any machine with the target's hardware can make it."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

from attrs import Factory, frozen

from hidet_core.runtime.archive import Kind, reading, writing
from hidet_core.runtime.variant import Variant, read_variant, write_variant
from hidet_core.tensor.device import Device, as_device

_TRIAL_FILE = Kind("tuning trial", 1, "the tuner")


@frozen(kw_only=True)
class Trial:
    """`file` holds a plan whose steps have rivals, and `entrants` numbers those of each step that take part.

        check    one step and one entrant: compare its outputs with the default's
        time     that, and then time the two
        race     a whole plan: choose among the entrants in place
        compare  whole plans, that of `file` and those of `others`: time each step of each

    Timing goes on for about `seconds`. It has hung if it takes `patience` seconds more than can be explained.
    """

    kind: Literal["check", "time", "race", "compare"]
    file: str
    sizes: dict[str, int]
    threads: int
    entrants: list[list[int]]
    seconds: float
    patience: float = 10.0
    others: list[str] = Factory(list)


@frozen(kw_only=True)
class Result:
    """`fault` is what the entrants did wrong. `obstacle` is why they could not be tried, through no fault of theirs.

    A check finds whether the entrant is `exact`, a timing gives `seconds` and `default_seconds`, a race `choices`, and
    a comparison the seconds of the `steps` of each plan.
    """

    fault: str | None = None
    obstacle: str | None = None
    exact: bool = False
    seconds: float = 0.0
    default_seconds: float = 0.0
    choices: list[int] | None = None
    steps: list[list[float]] | None = None


# Carries out one trial at a time, and survives whatever the code in it does.
Runner: TypeAlias = Callable[[Trial], Result]


def write_trial_file(path: Path, variant: Variant, device: Device) -> None:
    with writing(path, _TRIAL_FILE) as archive:
        record = write_variant(archive, variant, weights=True, source=False)
        archive.content = {"device": str(device), "variant": record}


def read_trial_file(path: str) -> tuple[Variant, Device]:
    with reading(path, _TRIAL_FILE) as archive:
        return read_variant(archive, archive.content["variant"]), as_device(archive.content["device"])
