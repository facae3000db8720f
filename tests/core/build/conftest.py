from tests.support.registry import scratch_registry  # noqa: F401
