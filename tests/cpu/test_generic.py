import numpy as np
import pytest

from hidet_core import HidetIndexError, arg_reduce, compute, reduce, scan, symbol, trace_from
from hidet_core.ir import if_then_else
from hidet_core.ir.evaluate import evaluate_task
from tests.support.kernels import defined


def test_definitions_that_no_bundled_operator_has():
    def define(x):
        m, n = x.shape
        totals = compute("totals", [m], lambda i: reduce([n], lambda k: x[i, k], "sum"))
        return [
            totals,
            compute("reads_an_output", [m, n], lambda i, j: x[i, j] - totals[i]),
            compute("nested", [], lambda: reduce([m], lambda i: reduce([n], lambda k: x[i, k], "prod"), "sum")),
            compute("guarded", [m + 2], lambda i: if_then_else(i < m, reduce([n], lambda k: x[i, k], "max"), 7)),
            compute("any", [n], lambda j: reduce([m], lambda i: x[i, j] > 1, "or")),
            compute("all", [m], lambda i: reduce([n], lambda k: x[i, k] > -2, "and")),
            compute("where", [n], lambda j: arg_reduce(m, lambda i: abs(x[i, j]), "min")),
            scan("products", [m, n], lambda i, j: x[i, j] * 0.5, 0, "prod", exclusive=True, reverse=True),
        ]

    x = symbol(["m", "n"])
    outputs = defined(define, x)
    compiled = trace_from(outputs, x).build()
    assert [kernel.provider for kernel in compiled.kernels] == ["cpu"]
    for shape in (5, 37), (1, 1), (20, 16), (3, 0):
        array = np.random.randn(*shape).astype(np.float32)
        expected = evaluate_task(outputs[0].op.task, [array], dict(zip(x.shape, shape, strict=True)))
        for found, wanted in zip(compiled(array), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_any_definition_that_gathers_is_checked():
    table, ids = symbol([4]), symbol([2], "int32")
    gathered = defined(lambda a, b: [compute("y", b.shape, lambda i: a[b[i]])], table, ids)
    compiled, values = trace_from(gathered, [table, ids]).build(), np.arange(4, dtype=np.float32)
    assert compiled(values, np.int32([3, 0])).tolist() == [3, 0]
    for bad in 4, -1, 2**31 - 1:
        with pytest.raises(HidetIndexError, match="out of range"):
            compiled(values, np.int32([0, bad]))


@pytest.mark.parametrize("size", [4, "n"])
@pytest.mark.parametrize("index", [lambda i: i + 1, lambda i: i - 1, lambda i: -1])
def test_a_definition_that_is_sure_to_stray_is_refused(size, index):
    with pytest.raises(HidetIndexError, match="guard it with if_then_else"):
        defined(lambda a: [compute("y", a.shape, lambda i: a[index(i)])], symbol([size]))
