"""What the table claims. None of this needs the library."""

from collections import Counter

import pytest

import hidet
from benchmarks.models import MODELS
from hidet import ops
from hidet_cudnn import partition_for_cudnn
from tests.cuda_rig import gpu
from tests.support.gpu_libraries import claims, optimized, partitioned
from tests.support.graphs import weight
from tests.support.processes import Sandbox


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_softmax(dtype):
    x = hidet.symbol(["n", 5, 3], dtype, "cuda")
    graph = hidet.trace_from([ops.softmax(x, 1), ops.logsoftmax(x, 2)], [x])
    assert sorted(claims(partition_for_cudnn(graph))) == ["cudnn.log_softmax", "cudnn.softmax"]


def test_a_residual_block_takes_the_longest_epilogues():
    w, bias = [weight(4, 4, 3, 3) for _ in range(4)], weight(4, 1, 1)

    def block(x):
        h = ops.relu(ops.conv2d(ops.relu(ops.conv2d(x, w[0], padding=1) + bias), w[1], padding=1))
        return ops.conv2d(ops.relu(ops.conv2d(h, w[2], padding=1) + bias + x), w[3])

    found, _ = partitioned("cudnn", block, ["n", 4, 6, 6])
    assert found == ["cudnn.conv_bias_relu", "cudnn.conv_relu", "cudnn.conv_bias", "cudnn.conv"]


@pytest.mark.parametrize(
    ("dtype", "bias", "claimed", "reason"),
    [
        ("float32", (4,), ["cudnn.conv"], "not one number for each channel"),  # it goes along a row
        ("float32", (2, 1, 4, 1, 1), ["cudnn.conv"], "not one number for each channel"),
        ("float64", (4, 1, 1), [], "not float64"),
        ("int32", (4, 1, 1), [], "not int32"),
    ],
)
def test_a_convolution_that_is_turned_down(dtype, bias, claimed, reason):
    w, constant = weight(4, 4, 1, 1, dtype=dtype), weight(*bias, dtype=dtype) + 5
    found, reasons = partitioned("cudnn", lambda x: ops.relu(ops.conv2d(x, w) + constant), [1, 4, 4, 4], dtype=dtype)
    assert found == claimed and reason in reasons


def test_a_volume_in_float32_keeps_a_lone_relu():
    found, reasons = partitioned("cudnn", lambda x, w: ops.relu(ops.conv3d(x, w)), [1, 2, 4, 4, 4], [3, 2, 2, 2, 2])
    assert found == ["cudnn.conv"] and "a lone ReLU" in reasons


def heads(batch=(2, 3), width=16, queries="m", keys="n"):
    return [[2, 3, queries, width], [*batch, width, keys], [*batch, keys, width]]


HALVES = ["float16"] * 3


@pytest.mark.parametrize(
    ("shapes", "dtype", "outcome"),
    [
        (heads(), "bfloat16", "cudnn.attention"),
        ([*heads(), [2, 1, 1, "n"]], [*HALVES, "float32"], "cudnn.attention_mask"),
        (heads(), "float32", "not float32"),
        (heads(width=12), "float16", "multiple of 8"),
        (heads(width=136), "float16", "up to 128"),
        (heads(batch=(2, 1)), "float16", "are broadcast"),
        ([*heads(queries=1), [5, "n"]], "float16", "are broadcast"),
        ([*heads(), ["m", 1]], "float16", "broadcast over keys"),
        ([*heads(), ["m", "n"]], [*HALVES, "bool"], "one that is added"),
    ],
)
def test_attention(shapes, dtype, outcome):
    found, reasons = partitioned("cudnn", ops.attention, *shapes, dtype=dtype)
    assert found == [outcome] if outcome.startswith("cudnn.") else not found and outcome in reasons


def test_a_missing_library_is_named_when_it_is_asked_for_and_not_before(tmp_path):
    source = """
        import sys
        sys.modules["cudnn"] = None
        import hidet, hidet_cudnn
        graph = hidet.trace_from(hidet.ops.softmax(hidet.symbol([2, 3], device="cuda")))
        print(hidet_cudnn.partition_for_cudnn(graph).nodes[0].name)
        hidet.compile(graph, device="cuda", libraries=["cudnn"])
    """
    done = Sandbox(tmp_path, gpu.environment()).script(source, status=1)
    assert done.stdout == "cudnn.softmax\n"
    assert all(words in done.stderr.splitlines()[-1] for words in ("cuDNN", "pip install nvidia-cudnn-frontend"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "precision", "expected"),
    [
        ("resnet50", None, {"cudnn.conv_bias_relu": 33, "cudnn.conv_bias": 20}),
        ("resnet50", "float16", {"cudnn.conv": 53}),
        ("mobilenetv2", None, {"cudnn.conv_bias": 52}),
        ("minilm", None, {}),
        ("minilm", "float16", {"cudnn.attention_mask": 6}),
        ("vit", "bfloat16", {"cudnn.conv": 1, "cudnn.attention_mask": 12}),
        ("gpt2", "float16", {"cudnn.attention_mask": 12}),
    ],
)
def test_a_real_model(model, precision, expected):
    assert Counter(claims(partition_for_cudnn(optimized(MODELS[model], precision)))) == expected
