import numpy as np
import pytest

from hidet_core import recording, symbol, trace_from
from tests.support.fenced import fenced
from tests.support.marks import in_turn
from tests.support.schedules import VECTOR_UNITS, generic_only, pretend_target


def pytest_generate_tests(metafunc):
    in_turn(metafunc, "against_generic", VECTOR_UNITS, lambda unit: f"{unit[0] // 4} lanes")


@pytest.fixture
def against_generic(request):
    """Checks `fn`, built for `shapes`, against the generic kernels at each of `sizes`. Gives the compiled graph.

    The cache is tiny, so that small GEMMs are cut into slices as large ones are.
    """
    width, registers = request.param

    def check(fn, shapes, sizes=({},), dtype="float32", tolerance=2e-6, alter=lambda *arrays: None):
        inputs = [symbol(shape, dtype) for shape in shapes]
        with recording():
            graph = trace_from(fn(*inputs), inputs)
        with generic_only():
            generic = graph.build()
        with pretend_target(vector_bytes=width, vector_registers=registers, caches=(4096, 32 << 10)):
            compiled = graph.build()
        assert {kernel.provider for kernel in generic.kernels} == {"cpu"}
        assert "cpu_schedules" in {kernel.provider for kernel in compiled.kernels}
        for turn, values in enumerate(sizes):
            arrays = [np.random.randn(*(values.get(size, size) for size in shape)) for shape in shapes]
            alter(*arrays)
            arrays = [fenced(np.asarray(a).astype(inputs[0].dtype.numpy), at_end=turn % 3 < 2) for a in arrays]
            for position, pair in enumerate(zip(compiled.run_async(arrays), generic.run_async(arrays), strict=True)):
                found, expected = (y.numpy().astype(float) for y in pair)
                slack = tolerance * np.nan_to_num(np.abs(expected), posinf=0).max(initial=1)
                np.testing.assert_allclose(found, expected, 0, slack, strict=True, err_msg=f"{position} at {values}")
        return compiled

    return check
