"""The tuner's settings."""

import math
from numbers import Real

from hidet_core import Option


def _budget(value: object) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0):
        raise ValueError("a positive number of seconds")
    return None if value is None or math.isinf(value) else float(value)


def _executor(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name such as 'local' or 'dask'")
    return value


def _address(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ValueError("an address such as 'tcp://10.0.0.1:8786'")
    return value


BUDGET = Option("tuning_budget", None, "About how many seconds a build may search", parse=_budget, argument="seconds")
EXECUTOR = Option(
    "executor", "local", "What compiles and measures candidates", parse=_executor, env="HIDET_EXECUTOR", argument="name"
)
# A cluster is sent the weights, and answers with objects that get unpickled.
SCHEDULER = Option(
    "scheduler",
    None,
    "Where the executor's cluster is",
    parse=_address,
    env="HIDET_SCHEDULER",
    chooses_code=True,
    argument="address",
)
