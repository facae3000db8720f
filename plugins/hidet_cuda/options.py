"""The back end's settings."""

import re

from hidet_core import Option


def _arch(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and re.fullmatch(r"sm_\d+a?", value)):
        raise ValueError("a name such as 'sm_80'")
    return value


ARCH = Option("cuda.arch", None, "The architecture to build for; None is this GPU's", parse=_arch, argument="name")
