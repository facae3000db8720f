"""Where a tensor lives."""

import re
from typing import TypeAlias

from attrs import frozen

from hidet_core.errors import HidetValueError


@frozen(repr=False)
class Device:
    """`kind` is the name of a back end; `id` tells apart several devices of that kind."""

    kind: str
    id: int | None = None

    def __repr__(self) -> str:
        return self.kind if self.id is None else f"{self.kind}:{self.id}"


HOST = Device("cpu")

DeviceLike: TypeAlias = Device | str


def as_device(device: DeviceLike) -> Device:
    """The device that text such as "cpu" or "cuda:1" names."""
    if isinstance(device, Device):
        return device
    parts = re.fullmatch(r"(\w+)(?::(\d+))?", device) if isinstance(device, str) else None
    if parts is None:
        raise HidetValueError(f"a device is written like 'cpu' or 'cuda:0', not {device!r}")
    number = None if parts[2] is None else int(parts[2])
    if parts[1] == HOST.kind and number:
        raise HidetValueError(f"there is one device 'cpu', and no {device!r}")
    return HOST if parts[1] == HOST.kind else Device(parts[1], number)
