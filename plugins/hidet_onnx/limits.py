"""Bounds that no real model comes near, so that a damaged or hostile one is refused before it costs time or memory."""

from hidet_core import UnsupportedError

MAX_NESTING = 32
MAX_NODES = 1_000_000
MAX_RANK = 32
# An input that holds sizes, axes or scales. The longest are the sizes of a Split.
MAX_SETTINGS = 1 << 16
# A constant that the model does not store but has computed, such as by ConstantOfShape or Expand.
MAX_FOLDED_BYTES = 1 << 32


def check_limit(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise UnsupportedError(f"{what} is {found:,}, and the limit is {limit:,}")
