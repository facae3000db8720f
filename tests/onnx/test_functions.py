"""Functions, and the subgraphs and values that converters of control flow rely on."""

import numpy as np
import onnx
import pytest

from hidet_core import HidetValueError, UnsupportedError, compile, symbol
from hidet_onnx import from_onnx
from tests.support.onnx_models import assert_compiles_like_reference, make_model, randn


def with_functions(model, *texts):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in texts)
    return model


def calling(body, *functions):
    return with_functions(make_model("float[n,3] x", body, domains=["local"]), *functions)


def test_local_functions_nest_and_bind_attributes_and_optional_inputs():
    model = calling(
        "a, b = local.Outer<slope=0.5>(x)  c = local.Leak(x)  _t = Neg(x)  d = local.Bound(x, , limit)",
        "Leak <alpha: float = 0.25> (x) => (y) { _t = LeakyRelu<alpha: float = @alpha>(x)  y = Add(_t, x) }",
        "Outer <slope> (v) => (x, y) { x = local.Leak<alpha: float = @slope>(v)  y = local.Leak(x) }",
        "Bound (x, low, high) => (y) { y = Clip(x, low, high) }",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.1), "limit"))
    assert_compiles_like_reference(model, {"x": randn(5, 3)})


def test_a_subgraphs_own_names_hide_the_parameters_of_its_function():
    function = """F (v, x, c, w) => (y, z) {
        n = Constant<value_int=3>()
        y = Loop(n, , v) <body = g (int64 i, bool c, float[?,3] v) => (bool d, float[?,3] u) {
            d = Identity(c)  u = Add(v, x) }>
        yes = Constant<value = bool {1}>()
        z = If(yes) <then_branch = a () => (float[?,3] p) { q = Add(x, w)  p = Add(q, s) },
                     else_branch = b () => (float[?,3] r) { r = Neg(w) }> }"""
    model = calling("y, z = local.F(x, x, , x)", function)
    for name in "w", "s":
        values, places = (
            onnx.numpy_helper.from_array(np.float32([5]), name),
            onnx.numpy_helper.from_array(np.array([1])),
        )
        branch = model.functions[0].node[-1].attribute[0].g
        branch.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [3]))
    outputs = compile(model).run({"x": np.float32([[1, 2, 3]])})
    assert [y.tolist() for y in outputs.values()] == [[[4, 8, 12]], [[1, 12, 3]]]


def test_an_operator_that_the_standard_defines_as_a_function_needs_no_converter():
    body = 'a = CenterCropPad<axes=[1]>(x, five)  b = NegativeLogLikelihoodLoss<reduction="sum">(x, t)'
    model = make_model("float[n,3] x, int64[n] t", body, five=np.array([5]))
    assert_compiles_like_reference(model, {"x": randn(4, 3), "t": np.array([0, 2, 1, 2])}, atol=1e-4)


def test_unsupported_operators_inside_functions_are_listed_with_the_rest():
    model = calling("[f] a = local.F(x)  [g] b = local.Absent(a)", "F (x) => (y) { [inner] y = Mystery(x) }")
    with pytest.raises(UnsupportedError, match=r"Mystery \(opset 21\): 'f/inner'\n  local.Absent \(opset 1\): 'g'"):
        from_onnx(model)


@pytest.mark.parametrize("call", ["local.F<extra=1>(x)", "NegativeLogLikelihoodLoss<extra=1>(x, x)"])
def test_an_attribute_that_a_function_does_not_take_is_refused(call):
    with pytest.raises(UnsupportedError, match="does not support the attribute 'extra'"):
        from_onnx(calling(f"y = {call}", "F (x) => (y) { y = Neg(x) }"))(symbol([2, 3]))


def test_a_function_that_calls_itself_is_refused():
    model = calling("y = local.F(x)", "F (x) => (y) { y = local.G(x) }", "G (x) => (y) { y = local.F(x) }")
    with pytest.raises(HidetValueError, match="calls itself"):
        from_onnx(model)


@pytest.mark.parametrize(
    ("count", "body", "message"),
    [(30, "t = local.F{0}(x)  y = local.F{0}(t)", "the number of nodes"), (40, "y = local.F{0}(x)", "the nesting")],
)
def test_functions_that_expand_without_measure_are_refused_unexpanded(count, body, message):
    functions = [f"F{i} (x) => (y) {{ {body.format(i + 1)} }}" for i in range(count)]
    with pytest.raises(UnsupportedError, match=f"{message}.* the limit is"):
        from_onnx(calling("y = local.F0(x)", *functions, f"F{count} (x) => (y) {{ y = Neg(x) }}"))
