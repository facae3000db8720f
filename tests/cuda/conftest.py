import pytest

from tests.support import operators
from tests.support.gpus import strict_memory
from tests.support.processes import Sandbox


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setattr(operators, "BACKEND", "cuda")
    with strict_memory():
        yield


@pytest.fixture
def no_driver(tmp_path):
    """A process on a machine with no GPU, or in which the driver sees none."""
    return Sandbox(tmp_path, {"CUDA_VISIBLE_DEVICES": ""})
