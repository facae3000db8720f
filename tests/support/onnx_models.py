"""Small ONNX models written as text, and onnxruntime as their reference."""

import numpy as np
import onnx
import onnxruntime

import hidet_core


def randn(*shape):
    return np.random.standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def make_model(inputs, body, *, opset=21, outputs=None, domains=(), **initializers):
    """A model from `inputs` ("float[n,3] x") and the nodes in `body`, both in ONNX's text syntax.

    Its outputs are `outputs`, or else every result whose name does not start with an underscore.
    """
    graph = onnx.parser.parse_graph(f"g ({inputs}) => () {{ {body} }}")
    results = [name for node in graph.node for name in node.output if name and not name.startswith("_")]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs or results)
    graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items())
    opsets = [onnx.helper.make_opsetid("", opset), *(onnx.helper.make_opsetid(domain, 1) for domain in domains)]
    ir_version = max(onnx.helper.find_min_ir_version_for(opsets[:1]), 4)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def run_reference(model, feeds):
    """onnxruntime's outputs by name, with its graph optimisations off. `model` is a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_same_outputs(actual, expected, *, rtol=1e-5, atol=1e-5):
    """Names, order, shapes and dtypes must be equal; floats close; all else exact."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        found = np.asarray(actual[name])
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=rtol, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=name)


def assert_compiles_like_reference(model, *runs, **tolerances):
    """Build `model` once, and compare it with onnxruntime on each dict of feeds."""
    compiled = hidet_core.compile(model)
    for feeds in runs:
        assert_same_outputs(compiled.run(feeds), run_reference(model, feeds), **tolerances)
    return compiled
