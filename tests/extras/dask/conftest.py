from tests.support.registry import scratch_registry  # noqa: F401
from tests.support.tuning import offer, oracle  # noqa: F401
