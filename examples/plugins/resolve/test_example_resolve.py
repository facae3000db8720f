import numpy as np
from example_resolve import register_resolve_rule

import hidet
from hidet import ops
from hidet.testing import check_rule

X = np.linspace(0, 9, 20, dtype=np.float32)


def test_it_keeps_the_numbers():
    (rule,) = register_resolve_rule()
    check_rule(rule, lambda x: ops.pow(x, 1.5), X)
    check_rule(rule, lambda x: ops.pow(x, 2.7), X, fires=False)


def test_it_acts_once_installed():
    graph = hidet.graph.optimize(hidet.trace_from(ops.pow(hidet.symbol([4]), 1.5)))
    assert [op.name for op in graph.nodes] == ["Sqrt", "Multiply"]
