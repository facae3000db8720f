import pytest
import torch

import hidet_torch.program
from hidet_torch import dynamo_config
from hidet_torch.freezing import FrozenWeights
from hidet_torch.region import Region


@pytest.fixture(autouse=True)
def fresh():
    """Inference, with default settings and nothing compiled."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    dynamo_config.reset()


def _spy(monkeypatch, owner, name, keep):
    calls, original = [], getattr(owner, name)

    def watched(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(keep(args, result))
        return result

    monkeypatch.setattr(owner, name, watched)
    return calls


@pytest.fixture
def regions(monkeypatch):
    """The regions that are loaded during the test, from a new build or from the cache."""
    return _spy(monkeypatch, Region, "__init__", lambda args, _: args[0])


@pytest.fixture
def builds(monkeypatch):
    """The graphs that are built, or found in the build cache, during the test."""
    return _spy(monkeypatch, hidet_torch.program, "compile", lambda _, built: built)


@pytest.fixture
def bindings(monkeypatch):
    """One entry for each time that a frozen region meets new weights."""
    return _spy(monkeypatch, FrozenWeights, "_remember", lambda *_: None)
