"""matmul, einsum and attention. The optimised legs also check the rules that resolve the last two."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hidet_ops as ops
from hidet_core import HidetTypeError, HidetValueError, symbol
from tests.support.operators import built, check_operator, on_torch, randn


def test_matmul_broadcasts_batches_and_takes_vectors():
    def products(a, b, v):
        return [a @ b, a[0, 0] @ b[0], a @ v, v @ b, v @ v]

    def operands(batch, m, k):
        return randn(batch, 1, m, k), randn(3, k, 18), randn(k)

    shapes = [("b", 1, "m", "k"), (3, "k", 18), ("k",)]
    more = [operands(1, 1, 1), operands(2, 0, 3), operands(1, 2, 0)]
    check_operator(products, products, *operands(2, 5, 7), shapes=shapes, more=more)


def test_matmul_of_other_types():
    check_operator(
        lambda i, h: [i @ i, h @ h.transpose(), i @ h[:, :2].astype("float64")],
        lambda i, h: [i @ i, np.full((2, 2), 3000, np.float16), i @ h[:, :2].astype(np.float64)],
        np.array([[2**12 + 1, -3], [5, 2**13 + 1]], np.int32),
        np.ones((2, 3000), np.float16),
    )


EQUATIONS = {
    "ij,jk->ik": "ab",
    "ij,jk": "ab",
    "ij, kl -> ljik": "ab",
    "ij,jk->": "ab",
    "ij,ij->j": "aa",
    "ij,jk,lk->li": "abb",
    "ji": "a",
    "ij->j": "a",
    "ii->i": "s",
    "ii,ik": "sb",
    "...ij,...jk": "cb",
    "...ij,...kj->k...i": "cc",
    "bij,bij->bi": "cu",
    "...j,...j->...": "ua",
}


def test_einsum():
    def products(einsum):
        def run(*operands):
            named = dict(zip("abscu", operands, strict=True))
            return {equation: einsum(equation, [named[x] for x in names]) for equation, names in EQUATIONS.items()}

        return run

    def operands(n):
        return randn(n, 3), randn(3, 5), randn(3, 3), randn(2, n, 3), randn(2, 1, 3)

    shapes = [("n", 3), (3, 5), (3, 3), (2, "n", 3), (2, 1, 3)]
    reference = products(lambda equation, arrays: np.einsum(equation, *arrays))
    check_operator(products(ops.einsum), reference, *operands(4), shapes=shapes, more=[operands(0)])


def test_attention():
    def fn(q, k, v, mask):
        return [
            ops.attention(q, k, v),
            ops.attention(q, k, v, mask),
            ops.attention(q, k, v, mask > -5),
            ops.attention(q, k, v, is_causal=True),
        ]

    def reference(q, k, v, mask):
        settings = [{}, {"attn_mask": mask}, {"attn_mask": mask > -5}, {"is_causal": True}]
        return [F.scaled_dot_product_attention(q, k.mT, v, scale=1, **setting) for setting in settings]

    def operands(queries, keys):
        mask = randn(2, 1, 1, keys)
        mask[0, ..., 1::2] = -np.inf
        return randn(2, 3, queries, 4), randn(2, 3, 4, keys), randn(2, 3, keys, 6), mask

    shapes = [(2, 3, "s", 4), (2, 3, 4, "t"), (2, 3, "t", 6), (2, 1, 1, "t")]
    check_operator(fn, on_torch(reference), *operands(5, 7), shapes=shapes, more=[operands(1, 1)])


def test_attention_can_give_zeros_to_a_query_that_sees_no_key():
    def fn(q, k, v, mask):
        return [ops.attention(q, k, v, mask, zero_rows=rows) for rows in (None, "masked", "nan")]

    def reference(q, k, v, mask):
        plain = torch.softmax((q @ k).masked_fill(~mask, -np.inf), -1) @ v
        return [plain, plain.masked_fill(~mask.any(-1, keepdim=True), 0), plain.nan_to_num(0)]

    q, mask = randn(4, 8), np.tril(np.ones((4, 5), bool), -1)
    q[2, 0] = np.nan
    check_operator(fn, on_torch(reference), q, randn(8, 5), randn(5, 3), mask)


def test_float16_attention_survives_scores_beyond_its_range():
    def reference(q, v):
        return (torch.softmax(q.float() @ q.float().T, -1) @ v.float()).half()

    q = 300 * randn(3, 4, dtype="float16")
    check_operator(
        lambda q, v: ops.attention(q, q.transpose(), v), on_torch(reference), q, randn(3, 2, dtype="float16")
    )


def test_inner_sizes_are_checked_on_entry():
    with pytest.raises(HidetValueError, match="inner sizes"):
        built(ops.matmul, symbol([2, "k"]), symbol([3, 2]))(randn(2, 4), randn(3, 2))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: x @ x, HidetValueError, r"inner sizes of \[2, 3\] and \[2, 3\]"),
        (lambda x: x @ symbol([]), HidetValueError, "rank 1 or more"),
        (lambda x: (x > 0) @ (x > 0)[0], HidetTypeError, "not booleans"),
        (lambda x: ops.einsum("ij,jk", [x]), HidetValueError, "needs 2 operands, not 1"),
        (lambda x: ops.einsum("ijk", [x]), HidetValueError, "does not fit an operand of rank 2"),
        (lambda x: ops.einsum("ij,jk", [x, x]), HidetValueError, "'j' .* not both 3 and 2"),
        (lambda x: ops.einsum("ij->ik", [x]), HidetValueError, "labels that its operands have"),
        (lambda x: ops.einsum("ij->ii", [x]), HidetValueError, "distinct labels"),
        (lambda x: ops.einsum("i..j", [x]), HidetValueError, "must be letters"),
        (lambda x: ops.attention(x[0], x, x), HidetValueError, "rank 2 or more"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make(symbol([2, 3]))
