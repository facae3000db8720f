import pytest

from tests.support.processes import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
