"""The real engines agree on a real model, or `benchmark` raises."""

import pytest

from benchmarks.comparison import Settings, benchmark
from benchmarks.engines import ENGINES
from benchmarks.models import MINILM, tokens

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["hidet-dynamic", "openvino", "eager", "inductor"])
@pytest.mark.long
def test_an_engine_agrees_with_onnxruntime_in_float32(name):
    case = MINILM.case("padded", tokens([9, 4]))
    own, _ = benchmark(case, [ENGINES[name], ENGINES["onnxruntime"]], Settings(seconds=0)).timings
    assert 0 < own.error <= 1e-5
