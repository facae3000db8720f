import pytest

from tests.support import operators
from tests.support.gpus import strict_memory


def pytest_generate_tests(metafunc):
    """A test that calls `check_operator` or `built` runs once for each back end."""
    if {"check_operator", "built"} & set(metafunc.function.__code__.co_names):
        metafunc.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.long)], indirect=True)


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    if getattr(request, "param", "cpu") == "cpu":
        yield
        return
    monkeypatch.setattr(operators, "BACKEND", "cuda")
    with strict_memory():
        yield
