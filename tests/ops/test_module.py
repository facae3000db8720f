"""Modules and their parameters."""

import numpy as np
import pytest

from hidet_core import HidetValueError, UnsupportedError, asarray
from hidet_ops.nn import Module


class Scale(Module):
    def __init__(self, inner=None):
        self.gain, self.count, self.label, self.inner = asarray([2.0, 3.0]), asarray(1), "not a parameter", inner

    def forward(self, x, *, twice=False):
        return self.gain * (self.inner(x) if twice else x)


def test_calling_and_naming():
    model = Scale(Scale())
    assert model(asarray(1.0), twice=True).tolist() == [4.0, 9.0]
    assert list(model.state_dict()) == ["gain", "count", "inner.gain", "inner.count"]
    assert dict(model.named_parameters()) == model.state_dict()
    assert list(model.parameters()) == [model.gain, model.count, model.inner.gain, model.inner.count]
    with pytest.raises(UnsupportedError, match="does not define forward"):
        Module()()


def test_loading_converts_to_the_parameters_dtype():
    model = Scale(Scale())
    model.load_state_dict(model.state_dict() | {"inner.gain": np.array([5, 7])})
    assert (model.inner.gain.signature(), model.inner.gain.tolist()) == ("float32[2]", [5.0, 7.0])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"gain": [0, 0], "cuont": 0}, r"missing \['count'\], unexpected \['cuont'\]"),
        ({"gain": [0, 0], "count": [0]}, r"'count' has shape \[1\], expected \[\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    model = Scale()
    before = model.state_dict()
    with pytest.raises(HidetValueError, match=message):
        model.load_state_dict(state)
    assert model.state_dict() == before


def test_to_casts_only_floats():
    model = Scale(Scale())
    assert model.to("float16") is model
    assert [str(x.dtype) for x in model.parameters()] == ["float16", "int64"] * 2
