"""A measurement and its result. Both are plain data, so that any machine with the target's hardware can make it."""

from pathlib import Path
from typing import Literal, TypeAlias

from attrs import Factory, frozen

from hidet_core import Device, as_device
from hidet_core.runtime import Kind, Variant, read_variant, reading, write_variant, writing

# The values of symbols, by name.
Sizes: TypeAlias = dict[str, int]
# The half-open ranges of a set of random inputs: [lowest float, highest float, lowest integer, highest integer].
Ranges: TypeAlias = list[float]

_TRIAL_FILE = Kind("tuning trial", 1, "the tuner")


@frozen(kw_only=True)
class Trial:
    """One measurement. Each of `files` holds a plan and its code, and `candidates` numbers its steps' alternatives.

        check    one step and one candidate: compare its outputs with the default's
        time     the same, and then time the two
        select   a whole plan: choose among the candidates of all its steps
        compare  several whole plans: time each step of each
        trace    a whole plan: find which of `ranges` give valid inputs, and what runs on those

    A whole plan is timed on the inputs of all its `ranges`, or, if there are none, on the first that it accepts.
    Timing goes on for about `seconds`. A trial has hung if it takes `patience` seconds more than can be explained.
    """

    kind: Literal["check", "time", "select", "compare", "trace"]
    files: list[str]
    sizes: Sizes
    threads: int
    candidates: list[list[int]] = Factory(list)
    ranges: list[Ranges] = Factory(list)
    seconds: float = 0.0
    patience: float = 10.0


@frozen(kw_only=True)
class Result:
    """`fault` is what the candidates did wrong. `skip_reason` is why they could not be tried at all.

    check, time  whether the candidate is `exact`; its `seconds`, and the `default_seconds`
    select       the `choices`
    compare      the seconds of the `steps` of each plan
    trace        the `ranges` to use; for each step, its number of `launches` and a few of its `launch_sizes`
    """

    fault: str | None = None
    skip_reason: str | None = None
    exact: bool = False
    seconds: float = 0.0
    default_seconds: float = 0.0
    choices: list[int] | None = None
    steps: list[list[float]] | None = None
    ranges: list[Ranges] = Factory(list)
    launches: list[int] = Factory(list)
    launch_sizes: list[list[Sizes]] = Factory(list)


def write_trial_file(path: Path, variant: Variant, device: Device) -> None:
    with writing(path, _TRIAL_FILE) as archive:
        record = write_variant(archive, variant, weights=True, source=False)
        archive.content = {"device": str(device), "variant": record}


def read_trial_file(path: str) -> tuple[Variant, Device]:
    with reading(path, _TRIAL_FILE) as archive:
        return read_variant(archive, archive.content["variant"]), as_device(archive.content["device"])
