"""What the table claims. None of this needs the library."""

from collections import Counter

import pytest

import hidet
from benchmarks.models import MODELS
from hidet import ops
from tests.cuda_rig import gpu
from tests.support.gpu_libraries import claims, optimized, partitioned
from tests.support.graphs import weight
from tests.support.processes import Sandbox


def test_a_perceptron_takes_the_longest_epilogues():
    w, bias = [weight(4, 4) for _ in range(6)], weight(4)

    def program(x):
        x = ops.gelu(ops.relu(x @ w[0] + bias) @ w[1] + bias, approximate=True)
        x = ops.gelu(ops.relu(x @ w[2]) @ w[3], approximate=True)
        return ops.abs(bias + x @ w[4]) @ w[5]

    epilogues = "_bias_relu", "_bias_gelu", "_relu", "_gelu", "_bias", ""
    assert partitioned("cublas", program, ["n", 2, 4])[0] == [f"cublas.matmul{epilogue}" for epilogue in epilogues]


def test_the_exact_gelu_stays_with_us():
    w, bias = weight(4, 5), weight(5)
    found, reasons = partitioned("cublas", lambda x: ops.gelu(x @ w + bias), ["n", 4])
    assert found == ["cublas.matmul_bias"] and "approximation by tanh" in reasons


@pytest.mark.parametrize(
    ("a", "b", "bias", "dtype", "claimed", "reason"),
    [
        ([5, 4], ["n", 4, 5], [5], "float16", ["cublas.matmul_bias"], ""),
        (["n", 3, 5, 4], ["n", 3, 4, 5], [1, 5], "float64", ["cublas.matmul_bias"], ""),
        ([5, 4], [4, 5], [5, 1], "float32", ["cublas.matmul"], "not one number for each channel"),
        ([2, 1, 5, 4], [2, 3, 4, 5], [5], "float32", [], "broadcast along some axes"),
        ([4], [4, 5], [5], "float32", [], "a vector"),
        ([5, 4], [4, 5], [5], "int32", [], "not int32"),
    ],
)
def test_shapes_and_types(a, b, bias, dtype, claimed, reason):
    constant = weight(*bias, dtype=dtype) + 5
    found, reasons = partitioned("cublas", lambda x, y: x @ y + constant, a, b, dtype=dtype)
    assert found == claimed and reason in reasons


def test_a_missing_library_is_named_when_it_is_asked_for_and_not_before(tmp_path):
    source = """
        import sys
        sys.modules["nvmath"] = None
        import hidet
        x = hidet.symbol([3, 3], device="cuda")
        graph = hidet.trace_from(x @ x)
        print(hidet.graph.partition(graph, ["cublas"]).nodes[0].name)
        hidet.compile(graph, device="cuda", libraries=["cublas"])
    """
    done = Sandbox(tmp_path, gpu.environment()).script(source, status=1)
    assert done.stdout == "cublas.matmul\n"
    assert all(words in done.stderr.splitlines()[-1] for words in ("cuBLASLt", "pip install nvmath-python"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "precision", "expected"),
    [
        ("resnet50", None, {"cublas.matmul_bias": 1}),
        ("minilm", None, {"cublas.matmul_bias": 36}),
        ("minilm", "float16", {"cublas.matmul": 36}),
        ("gpt2", None, {"cublas.matmul_bias": 48, "cublas.matmul": 1}),
    ],
)
def test_a_real_model(model, precision, expected):
    assert Counter(claims(hidet.graph.partition(optimized(MODELS[model], precision), ["cublas"]))) == expected
