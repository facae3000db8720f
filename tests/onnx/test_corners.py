"""Models in which a careless import or optimisation would change the answer, against onnxruntime."""

import numpy as np

import hidet_core
from tests.support.onnx_models import (
    assert_compiles_like_reference,
    assert_same_outputs,
    floats,
    ints,
    make_model,
    randn,
    run_reference,
)


def test_windows_at_the_edges():
    body = """
        upper = Conv<auto_pad="SAME_UPPER", strides=[3,2]>(x, w)
        lower = Conv<auto_pad="SAME_LOWER", strides=[3,2]>(x, w)
        depthwise = Conv<group=2, strides=[1,2], pads=[2,0,0,1], dilations=[2,1]>(x, each)
        peak = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        mean = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,0], ceil_mode=1, count_include_pad=1>(x)
        row = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, "", "", one_row)
        odd = Resize<mode="linear">(x, "", scales)
    """
    constants = {"w": randn(3, 2, 4, 2), "each": randn(4, 1, 2, 3), "one_row": ints(1, 2, 1, 4)}
    model = make_model("float[1,2,7,6] x", body, opset=22, scales=floats(1, 1, 0.625, 1.25), **constants)
    assert_compiles_like_reference(model, {"x": randn(1, 2, 7, 6) - 9})


def test_what_is_fused_or_folded_stays_whole_for_its_other_readers():
    body = """
        raw = Conv(x, w)
        first = BatchNormalization<epsilon=0.5>(raw, gain, shift, shift, spread)
        _again = Conv(first, w)
        second = BatchNormalization(_again, shift, gain, gain, spread)
        _active = Relu(second)
        rest = Sub(_active, _again)
        twin = Identity(rest)
    """
    constants = {"w": randn(2, 2, 1, 1), "gain": floats(0, -3), "shift": floats(1, 0.5), "spread": floats(2, 0.1)}
    outputs = ["raw", "first", "second", "rest", "twin", "x", "w"]
    model = make_model("float[n,2,3,3] x, float[1] idle", body, outputs=outputs, **constants)
    model.graph.output[5].CopyFrom(model.graph.input[0])
    assert_compiles_like_reference(model, {"x": randn(2, 2, 3, 3), "idle": randn(1)})


def test_arithmetic_that_only_resembles_an_identity():
    body = """
        minus = Sub(nought, x)
        under = Div(unit, x)
        grown = Mul(units, x)
        deeper = Add(x, deep_nought)
        _more = Add(unit, x)
        less = Sub(x, _more)
        toward_zero = Div(i, eight)
        floored = Mod(i, minus_three)
        truncated = Mod<fmod=1>(i, eight)
        _stored = Reshape(units, keep)
        stored = Mul(_stored, x)
        nothing = Reshape<allowzero=1>(empty, keep_none)
    """
    constants = {"nought": np.float32(0), "unit": np.float32(1), "units": np.ones((3, 1, 1), np.float32)}
    constants |= {"deep_nought": floats([0]), "eight": np.int64(8), "minus_three": np.int64(-3)}
    constants |= {"keep": ints(0, -1), "keep_none": ints(0, 9)}
    model = make_model("float[2] x, int64[n] i, float[4,0] empty", body, **constants)
    assert_compiles_like_reference(model, {"x": floats(-2, 0.25), "i": np.arange(-17, 18), "empty": randn(4, 0)})


def test_a_norm_far_from_zero_and_a_softmax_of_an_old_opset():
    model = make_model("float[2,3,16] x", "y = LayerNormalization<axis=-2>(x, gain)", gain=randn(3, 16))
    assert_compiles_like_reference(model, {"x": 4096 + np.round(4 * randn(2, 3, 16)) / 2}, atol=1e-3)
    model = make_model("float[2,3,4] x", "a = Softmax(x)  b = LogSoftmax<axis=0>(x)  c = Hardmax(x)", opset=12)
    assert_compiles_like_reference(model, {"x": randn(2, 3, 4)})


def test_batch_norm_with_statistics_for_each_position():
    body = "y = BatchNormalization<spatial=0>(x, gain, shift, shift, spread)"
    model = make_model("float[n,2,3] x", body, opset=7, gain=randn(2, 3), shift=randn(2, 3), spread=randn(2, 3) ** 2)
    assert_compiles_like_reference(model, {"x": randn(4, 2, 3)})


def test_arrays_that_are_strided_or_read_only_and_names_that_nearly_collide():
    model = make_model("float[n,3] a, float[n,3] b, float[n,3] c", "_d = Sub(a, b)  y = Div(_d, c)")
    names = {"a": "x.1", "b": "x_1", "c": "X:1"}
    for value in model.graph.input:
        value.name = names[value.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    frozen = np.frombuffer(randn(4, 3).tobytes(), np.float32).reshape(4, 3)
    assert_compiles_like_reference(
        model, {"x.1": randn(3, 8).T[::-2], "x_1": frozen, "X:1": np.broadcast_to(randn(3), (4, 3))}
    )


def test_sizes_that_arrive_as_inputs_need_no_new_build():
    body = """
        reshaped = Reshape(x, shape)
        expanded = Expand(x, target)
        tiled = Tile(x, repeats)
        sliced = Slice(x, starts, ends)
        padded = Pad(x, pads)
        filled = ConstantOfShape(repeats)
        resized = Resize(x, "", "", repeats)
        a, b = Split<axis=1>(x, parts)
        steps = Range(start, limit, delta)
    """
    lengths = {"shape": 3, "target": 3, "repeats": 2, "starts": 2, "ends": 2, "pads": 4, "parts": 2}
    inputs = ", ".join(f"int64[{length}] {name}" for name, length in lengths.items())
    model = make_model(f"float[1,n] x, {inputs}, float start, float limit, float delta", body)

    def feeds(n, bounds, *lists):
        scalars = dict(zip(["start", "limit", "delta"], map(np.array, floats(*bounds)), strict=True))
        return {"x": randn(1, n), **dict(zip(lengths, map(np.array, lists), strict=True)), **scalars}

    compiled = assert_compiles_like_reference(
        model,
        feeds(6, (1, 2, 0.3), [0, -1, 2], [2, 3, 1], [2, 3], [0, -4], [2**63 - 1, -1], [1, -1, 0, 2], [2, 4]),
        feeds(4, (3, 9, -1), [2, 2, 1], [1, 1, 4], [1, 2], [0, 3], [1, 2], [0, 0, 2, 0], [4, 0]),
    )
    assert compiled.kernels


def test_axes_that_arrive_as_inputs():
    model = make_model(
        "float[2,1,3] x, int64[1] axes", "total = ReduceSum<keepdims=0>(x, axes)  y = Unsqueeze(x, axes)"
    )
    assert_compiles_like_reference(model, *({"x": randn(2, 1, 3), "axes": ints(axis)} for axis in (0, -1, 0)))


def test_an_empty_constant_keeps_its_symbolic_sizes():
    model = make_model("float[0,n] x", "_shape = Shape(x)  y = ConstantOfShape(_shape)")
    assert_compiles_like_reference(model, {"x": randn(0, 3)})


def test_mean_variance_normalization_of_constant_and_offset_channels():
    x = randn(2, 3, 9, 11) + floats(0, 0, 3000).reshape(3, 1, 1)
    x[:, 0] = 200.1
    y = hidet_core.compile(make_model("float[2,3,9,11] x", "y = MeanVarianceNormalization(x)")).run({"x": x})["y"]
    centred = x - x.mean((0, 2, 3), float, keepdims=True)
    np.testing.assert_array_equal(y[:, 0], 0)
    np.testing.assert_allclose(y[:, 1:], centred[:, 1:] / centred[:, 1:].std((0, 2, 3), keepdims=True), atol=2e-4)


def test_optional_outputs_without_a_name_are_left_out():
    weights = {"g": randn(2), "v": floats(1, 2)}
    short, long = (
        make_model("float[1,2,3] x", "y = BatchNormalization(x, g, g, g, v)", opset=12, **weights) for _ in "ab"
    )
    long.graph.node[0].output.extend([""] * 4)
    feeds = {"x": randn(1, 2, 3)}
    assert_same_outputs(hidet_core.compile(long).run(feeds), run_reference(short, feeds))
