"""Compiled code as plain data, and the part of a back end that brings it back."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen

from hidet_core.errors import PluginError, UnsupportedError
from hidet_core.runtime.plan import Library
from hidet_core.tensor.storage import DeviceDriver, find_driver


@frozen(kw_only=True, eq=False)
class Binary:
    """What a `Library`'s `binary()` gives, and a saved file holds.

    `requires` names the features that a machine needs to run it, and `rank` is higher for the better of two that a
    machine can run. `files` are all that is needed to run, and `sources` are for reading. `details` is any JSON that
    the back end wants back; it should hold a version.
    """

    backend: str
    arch: str
    requires: tuple[str, ...] = ()
    rank: int = 0
    files: Mapping[str, bytes] = field(repr=False)
    sources: Mapping[str, bytes] = field(factory=dict, repr=False)
    details: Mapping[str, Any] = field(factory=dict, repr=False)


class Loader(DeviceDriver):
    """As much of a back end as a saved file needs. It must work with no compiler, and write nowhere."""

    def lacking(self, binary: Binary) -> str | None:
        """What this machine lacks to run `binary`, or None. None of its code may be loaded to find out."""
        return None

    def load(self, binary: Binary) -> Library:
        """The library that gave `binary`."""
        raise UnsupportedError(f"the back end {self.name!r} cannot load saved code")

    def record(self, graph: Any, example: Sequence[Any]) -> Any:
        """A `CompiledGraph`'s launches, recorded on the inputs `example` for the device to replay."""
        raise UnsupportedError(f"cuda_graph needs a GPU graph, and the back end {self.name!r} cannot replay one")


def find_loader(name: str) -> Loader:
    driver = find_driver(name)
    if not isinstance(driver, Loader):
        raise PluginError(f"the back end {name!r} must derive from hidet_core.Backend")
    return driver
