"""Grouped heads, key lengths and RoPE. Plain attention is tested with the other products."""

import numpy as np
import pytest

import hidet
from hidet import ops
from tests.support.operators import built, randn


def reference(q, k, v, lengths, causal, mask):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    ends = lengths.reshape(-1, 1, 1, 1) + causal * np.arange(1 - q.shape[2], 1)[:, None]
    weights = np.exp(q.astype(float) @ k + mask) * (np.arange(k.shape[-1]) < ends)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_heads_with_a_length_for_each_sequence(causal, fused):
    def fn(q, k, v, mask, lengths):
        return ops.attention(q, k, v, mask, causal, zero_rows="masked", key_lengths=lengths, enable_gqa=True)

    shapes = [4, 6, "n", 8], [4, 2, 8, 150], [4, 2, 150, 5], [6, 1, 150]
    with hidet.graph.PassContext().set_use_attention(fused):
        run = built(fn, *map(hidet.symbol, shapes), hidet.symbol([4], "int32"))
    for queries in 1, 9:
        q, k, v, mask = (randn(*(queries if size == "n" else size for size in shape)) for shape in shapes)
        lengths = np.int32([0, 3, 77, 150])
        np.testing.assert_allclose(run(q, k, v, mask, lengths)[0], reference(q, k, v, lengths, causal, mask), atol=1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("pairs", "dtype"), [(4, "float32"), (3, "float16")])
def test_rope_multiplies_each_pair_by_a_complex_number(interleaved, pairs, dtype):
    x, angles = randn(2, 5, 8, dtype=dtype), randn(5, pairs)
    first = np.arange(pairs) * (1 + interleaved)
    second, expected = first + (1 if interleaved else pairs), x.astype(float)
    rotated = (expected[..., first] + 1j * expected[..., second]) * np.exp(1j * angles)
    expected[..., first], expected[..., second] = rotated.real, rotated.imag

    def fn(x, angles):
        return ops.rotary_embedding(x, ops.cos(angles), ops.sin(angles), interleaved=interleaved)

    (found,) = built(fn, hidet.symbol([2, "n", 8], dtype), hidet.symbol(["n", pairs]))(x, angles)
    np.testing.assert_allclose(found, expected.astype(dtype), rtol=np.finfo(dtype).eps, atol=1e-6, strict=True)


def test_mistakes():
    q, k, v = map(hidet.symbol, ([2, 6, 3, 8], [2, 4, 8, 5], [2, 4, 5, 8]))
    with pytest.raises(hidet.HidetValueError, match="6 heads of queries must divide among 4"):
        ops.attention(q, k, v, enable_gqa=True)
    with pytest.raises(hidet.HidetTypeError, match="key_lengths must be a tensor of integers"):
        ops.attention(q[:, :4], k, v, key_lengths=hidet.symbol([2]))
    with pytest.raises(hidet.HidetValueError, match="one for each sequence"):
        ops.attention(q[:, :4], k, v, key_lengths=hidet.symbol([2, 4], "int64"))
    with pytest.raises(hidet.HidetValueError, match="5 pairs do not fit in a head_dim of 8"):
        ops.rotary_embedding(q, *[hidet.symbol([3, 5])] * 2)
    with pytest.raises(hidet.HidetValueError, match="cos and sin of one shape"):
        ops.rotary_embedding(q, hidet.symbol([3, 4]), hidet.symbol([4]))
