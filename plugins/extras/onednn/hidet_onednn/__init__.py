"""oneDNN as a target for partitioning. The library itself is loaded only when a graph asks for it."""

from hidet_core import hookimpl
from hidet_offload import PatternTable

__all__: list[str] = []


@hookimpl(optionalhook=True)
def register_pattern_table() -> list[PatternTable]:
    from hidet_onednn.table import TABLE  # noqa: PLC0415 - entry modules are light

    return [TABLE]
