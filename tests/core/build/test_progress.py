import io
import sys

import pytest

import hidet_ops as ops
from hidet_core import symbol, trace_from
from hidet_core.build import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    trace_from(ops.exp(symbol([3]))).build()
    assert (
        ("generating" in stream.getvalue() and "compiling" in stream.getvalue()) if terminal else not stream.getvalue()
    )
