"""Small graphs, for tests of passes and rules."""

import numpy as np

from hidet_core import SubgraphRewriteRule, asarray, symbol, trace_from


def trace(program, *shapes, dtype="float32"):
    """The graph of `program` on symbols of these shapes."""
    inputs = [symbol(shape, dtype) for shape in shapes]
    return trace_from(program(*inputs), inputs)


def names(graph):
    """The operators that each run computes, in order. Work on weights alone is left out."""
    return [op.name for op in graph.nodes if not all(y.is_const for y in op.outputs)]


def weight(*shape, dtype="float32"):
    return asarray(np.random.standard_normal(shape), dtype=dtype)


def assert_same_results(before, after, *inputs, tolerance=0.0):
    """On `inputs`, or else random ones in which every symbolic size is 3. With no tolerance, the same bits."""
    tensors = [asarray(given, dtype=x.dtype) for given, x in zip(inputs, before.inputs, strict=False)] or [
        asarray(3 * np.random.standard_normal([n if isinstance(n, int) else 3 for n in x.shape]), dtype=x.dtype)
        for x in before.inputs
    ]
    for old, new in zip(before.forward(tensors), after.forward(tensors), strict=True):
        assert new.signature() == old.signature()
        expected, actual = old.numpy(), new.numpy()
        if tolerance:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
        else:
            assert repr(actual.tolist()) == repr(expected.tolist()), f"{before}\n{after}\n{expected}\n{actual}"


class Rewrite(SubgraphRewriteRule):
    """A rule from a list of patterns and a function of the match."""

    def __init__(self, outputs, target, name="test", **settings):
        super().__init__(name)
        self.source, self.target = lambda: outputs, target
        vars(self).update(settings)
