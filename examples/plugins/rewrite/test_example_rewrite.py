import numpy as np
from example_rewrite import MergeExponentials

import hidet
from hidet import ops
from hidet.testing import check_rule

A, B = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)


def product(a, b):
    return ops.exp(a) * ops.exp(b)


def test_it_keeps_the_numbers():
    check_rule(MergeExponentials(), product, A, B, shapes=[["n", 5], ["n", 5]])


def test_it_leaves_mixed_types_alone():
    check_rule(MergeExponentials(), product, A, B.astype(np.float16), fires=False)


def test_it_acts_once_installed():
    a, b = hidet.symbol([4]), hidet.symbol([4])
    graph = hidet.graph.optimize(hidet.trace_from(product(a, b), [a, b]))
    assert [op.name for op in graph.nodes] == ["Add", "Exp"]
