import gc
import os

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collectstart():
    """Some modules draw their data as they are imported."""
    np.random.seed(0)


def pytest_collection_finish():
    """Collecting has imported torch, whose objects the garbage collector would otherwise walk again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_settings(tmp_path_factory):
    """Keep the developer's cache and configuration out of the tests, and out of the processes that they start."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    cache = os.environ.get("TEST_CACHE_DIR", shared / "cache")  # to keep compiled kernels from one run to the next
    for name in [name for name in os.environ if name.startswith("HIDET_") and name != "HIDET_ONEDNN_LIBRARY"]:
        del os.environ[name]
    os.environ["HIDET_CACHE_DIR"] = str(cache)
    os.environ["XDG_CONFIG_HOME"] = str(shared / "config")


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
