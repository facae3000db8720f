"""The bundled converters, compiled, against onnxruntime. A build is slow, so each model holds many nodes."""

import numpy as np
import pytest

from hidet_core import HidetIndexError, symbol, trace_from
from hidet_onnx import from_onnx
from tests.support.onnx_models import (
    assert_compiles_like_reference,
    assert_same_outputs,
    floats,
    ints,
    make_model,
    randn,
)

_TYPE_NAMES = {"float32": "float", "float64": "double"}


def check(body, feeds, opset=21, **initializers):
    inputs = [f"{_TYPE_NAMES.get(x.dtype.name, x.dtype.name)}{list(x.shape) or ''} {name}" for name, x in feeds.items()]
    assert_compiles_like_reference(make_model(", ".join(inputs), body, opset=opset, **initializers), feeds)


def each(op_types, operands, tag=""):
    return "\n".join(f"{op_type}_{tag} = {op_type}{operands}" for op_type in op_types.split())


def test_unary_operators():
    plain = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
        Identity LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
        Tan Tanh ThresholdedRelu"""
    body = f"""
        {each(plain, "(x)")}
        {each("Celu Elu LeakyRelu ThresholdedRelu", "<alpha=0.4>(x)", "alpha")}
        {each("Elu IsInf IsNaN Relu Softplus", "(wild)", "wild")}
        hard = HardSigmoid<alpha=0.7, beta=0.1>(x)
        selu = Selu<alpha=2.0, gamma=3.0>(x)
        shrink = Shrink<lambd=1.0, bias=0.25>(x)
        gelu = Gelu<approximate="tanh">(x)
        above = IsInf<detect_negative=0>(wild)
        below = IsInf<detect_positive=0>(wild)
        neither = IsInf<detect_positive=0, detect_negative=0>(wild)
    """
    x = np.append(randn(20), floats(0, 0.5, 1.5, -2.5, 1))
    check(body, {"x": x, "wild": floats(np.inf, -np.inf, np.nan, 200, -200)})


def test_binary_and_variadic_operators():
    body = f"""
        {each("Add Sub Mul Div Pow PRelu Equal Less LessOrEqual Greater GreaterOrEqual", "(x, y)")}
        {each("Add Div Mod BitwiseAnd BitwiseOr BitwiseXor Equal LessOrEqual", "(i, j)", "int")}
        {each("And Or Xor", "(Less_, LessOrEqual_)")}
        {each("Sum Mean Min Max", "(x, y, half)")}
        alone = Sum(x)
        not = Not(Less_)
        inverted = BitwiseNot(i)
        fmod = Mod<fmod=1>(x, y)
        fmod_int = Mod<fmod=1>(i, j)
        left = BitShift<direction="LEFT">(u, bits)
        right = BitShift<direction="RIGHT">(u, bits)
        cube = Pow(x, three)
        _positive = Abs(i)
        root = Pow(_positive, half)
        chosen = Where(Less_, x, half)
        clipped = Clip(x, low, half)
        capped = Clip(x, "", half)
        crossed = Clip(x, half, low)
        clipped_int = Clip(i, three)
    """
    x = randn(3, 4)
    feeds = {"x": x, "y": x[1].copy(), "i": np.arange(-7, 8).reshape(15, 1), "j": ints(-4, -1, 3)}
    feeds |= {"u": np.uint8([1, 77, 255]), "low": np.array(-0.3, np.float32)}
    check(body, feeds, half=np.float32(0.5), three=np.int64(3), bits=np.uint8([0, 2, 7]))


def test_casts_and_constants():
    body = """
        as_int = Cast<to=6>(x)
        as_bool = Cast<to=9>(x)
        as_half = Cast<to=10>(x)
        back = CastLike(as_bool, x)
        tensor = Constant<value = int32[2] {4, 5}>()
        one_float = Constant<value_float=1.5>()
        some_floats = Constant<value_floats=[1.5, 2.0]>()
        one_int = Constant<value_int=7>()
        shape = Constant<value_ints=[2, 3]>()
        zeros = ConstantOfShape(shape)
        nines = ConstantOfShape<value = int64[1] {9}>(shape)
        up = Range(start, one_float, step)
        down = Range(one_int, stop, back_step)
        none = Range(stop, one_int, back_step)
        kept, mask = Dropout(x, step)
    """
    constants = {"start": np.float32(-1), "step": np.float32(0.4), "stop": np.int64(-2), "back_step": np.int64(-2)}
    check(body, {"x": floats(-2.7, -0.2, 0, 0.6, 300.1)}, **constants)


REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"


def test_reductions():
    body = f"""
        {each(REDUCTIONS + " ReduceSum", "<keepdims=0>(x, axes)")}
        {each("ReduceMean ReduceSum ReduceL2 ReduceMax", "(i, last)", "int")}
        {each("ReduceSum ReduceMax", "(x)", "all")}
        {each("ReduceSum ReduceSumSquare", "<noop_with_empty_axes=1>(x, none)", "noop")}
        {each("ArgMax ArgMin", "<axis=-1>(i)", "first")}
        {each("ArgMax ArgMin", "<axis=1, keepdims=0, select_last_index=1>(i)", "last")}
        from_empty = ReduceSum(x, none)
        large = ReduceLogSumExp(big, last)
        running = CumSum(i, one)
        remaining = CumSum<exclusive=1, reverse=1>(x, one)
    """
    feeds = {"x": np.abs(randn(2, 3, 4)) + 0.1, "i": np.int32([[3, -9, 3, -9, 1], [0, 7, 7, 2, 0]])}
    feeds["big"] = floats([500, 501], [-500, -np.inf])
    check(body, feeds, axes=ints(0, -1), last=ints(-1), none=ints(), one=np.int64(1))


def test_products():
    body = """
        batched = MatMul(x, b)
        by_vector = MatMul(x, v)
        plain = Gemm(a, b)
        full = Gemm<alpha=0.5, beta=-2.0, transA=1, transB=1>(b, a, c)
        without_c = Gemm<beta=0.0>(a, b, nan)
        summed = Einsum<equation="bik,kj->jb">(x, b)
    """
    feeds = {"x": randn(2, 3, 4), "a": randn(3, 4), "b": randn(4, 5)}
    check(body, feeds, v=randn(4), c=randn(5, 1), nan=floats(np.nan))


def test_gemm_with_unit_factors_multiplies_by_nothing():
    x = symbol([2, 3])
    y = from_onnx(make_model("float[2,3] x", "y = Gemm<alpha=1.0>(x, w, b)", w=randn(3, 4), b=randn(4)))(x)
    assert [op.name for op in trace_from(y).nodes] == ["Matmul", "Add"]


def test_convolutions():
    body = """
        uneven = Conv<pads=[0,2,1,0], strides=[2,1], dilations=[1,2], kernel_shape=[3,2]>(x, w, bias)
        upper = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)
        lower = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)
        valid = Conv<auto_pad="VALID", group=2>(x, halves)
        wave = Conv<pads=[2,0]>(line, taps)
        back = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,2], dilations=[2,1]>(x, halves)
        back_grouped = ConvTranspose<group=2>(x, halves, bias)
        back_upper = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(x, halves)
        back_lower = ConvTranspose<auto_pad="SAME_LOWER", strides=[2,2]>(x, halves)
        back_shorter = ConvTranspose<strides=[2,2], output_shape=[10,14]>(x, halves)
        back_longer = ConvTranspose<strides=[2,2], output_shape=[14,16]>(x, halves)
    """
    weights = {"w": randn(4, 4, 3, 2), "halves": randn(4, 2, 3, 3), "taps": randn(2, 3, 4), "bias": randn(4)}
    check(body, {"x": randn(2, 4, 6, 7), "line": randn(1, 3, 9)}, **weights)


def test_pools():
    pools = "MaxPool AveragePool"
    body = f"""
        {each(pools, "<kernel_shape=[3,2], strides=[2,2], pads=[1,0,2,1]>(x)", "padded")}
        {each(pools, "<kernel_shape=[3,3], strides=[2,4], pads=[1,1,1,1], ceil_mode=1>(x)", "ceil")}
        {each(pools, '<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER">(x)', "same")}
        {each(pools, "<kernel_shape=[2,2], dilations=[2,3]>(x)", "dilated")}
        {each(pools, "<kernel_shape=[4]>(line)", "line")}
        {each("GlobalMaxPool GlobalAveragePool", "(x)")}
        counted = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)
    """
    check(body, {"x": randn(2, 3, 7, 8) - 4, "line": randn(1, 2, 9)}, opset=22)


def test_normalisations():
    body = f"""
        batch = BatchNormalization<epsilon=0.1, momentum=0.5>(x, gain, shift, shift, variance)
        instance = InstanceNormalization<epsilon=0.1>(x, gain, shift)
        group = GroupNormalization<num_groups=2>(x, gain, shift)
        layer, mean, inverse = LayerNormalization<axis=2, epsilon=0.1>(x, plane, plane)
        unbiased = LayerNormalization(x, row)
        rms = RMSNormalization<axis=-2, epsilon=0.1>(x, plane)
        {each("Softmax LogSoftmax", "(x)")}
        {each("Softmax LogSoftmax", "<axis=1>(x)", "inner")}
    """
    weights = {"gain": randn(6), "shift": randn(6), "variance": randn(6) ** 2, "plane": randn(3, 5), "row": randn(5)}
    check(body, {"x": randn(2, 6, 3, 5) + 1}, opset=23, **weights)


def test_group_norm_of_opset_18_scales_whole_groups():
    check("y = GroupNormalization<num_groups=2>(x, a, b)", {"x": randn(2, 6, 5)}, opset=18, a=randn(2), b=randn(2))


def test_layout_operators():
    body = """
        copied = Reshape(x, copy_first)
        nothing = Reshape<allowzero=1>(empty, zero_last)
        flat = Flatten(x)
        flat_front = Flatten<axis=0>(x)
        flat_back = Flatten<axis=-1>(x)
        lifted = Unsqueeze(x, ends)
        lowered = Squeeze(lifted, last)
        bare = Squeeze(lifted)
        reversed = Transpose(x)
        permuted = Transpose<perm=[0,2,3,1]>(x)
        joined = Concat<axis=-3>(x, x, x)
        a, b, c = Split<axis=1, num_outputs=3>(x)
        d, e, f = Split<axis=-1>(x, parts)
        spread = Expand(lifted, wide)
        tiled = Tile(x, repeats)
        dcr = DepthToSpace<blocksize=2>(x)
        crd = DepthToSpace<blocksize=2, mode="CRD">(x)
        deep = SpaceToDepth<blocksize=2>(x)
    """
    shapes = {"copy_first": ints(0, -1, 0), "zero_last": ints(4, 0), "wide": ints(1, 1, 3), "repeats": ints(2, 1, 1, 3)}
    feeds = {"x": randn(2, 8, 4, 6), "empty": randn(0, 3)}
    check(body, feeds, ends=ints(-1, 0), last=ints(-1), parts=ints(1, 0, 5), **shapes)


def test_indexing_operators():
    body = """
        taken = Gather<axis=-2>(x, picks)
        elements = GatherElements<axis=1>(x, spots)
        points = GatherND(x, picks)
        batched = GatherND<batch_dims=1>(x, picks)
        front = Slice(x, starts, ends)
        backwards = Slice(x, ends, far, axes, steps)
        clamped = Slice(x, far, far, axes, steps)
        zeros = Pad(x, pads)
        filled = Pad(x, two_pads, seven, axes)
        fed = Pad(x, pads, fill)
        reflected = Pad<mode="reflect">(x, pads)
        edged = Pad<mode="edge">(x, pads)
        wrapped = Pad<mode="wrap">(x, pads)
        upper = Trilu(x)
        lower = Trilu<upper=0>(x, minus_one)
        upper_fed = Trilu(x, k)
        lower_fed = Trilu<upper=0>(x, k)
    """
    feeds = {"x": randn(3, 4, 5), "picks": ints([0, -1], [2, 3], [-3, 1]), "spots": np.random.randint(-4, 4, (2, 6, 5))}
    feeds |= {"fill": np.array(2.5, np.float32), "k": np.array(2)}
    slices = {"starts": ints(1, -3), "ends": ints(2**63 - 1, -1), "far": ints(-(2**63), -99), "steps": ints(-2, -1)}
    pads = {"pads": ints(0, 2, 1, 1, 0, 3), "two_pads": ints(2, -1, -2, 1), "seven": np.float32(7)}
    check(body, feeds, axes=ints(-1, 0), minus_one=np.int64(-1), **slices, **pads)


def test_a_bad_component_of_a_gather_nd_index_raises_though_the_row_exists():
    module = from_onnx(make_model("float[3,4] x, int64[1,2] at", "y = GatherND(x, at)"))
    with pytest.raises(IndexError):
        module(randn(3, 4), ints([0, 5]))


def test_resize():
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    body = "\n".join(
        [
            *(f'{t} = Resize<mode="linear", coordinate_transformation_mode="{t}">(x, "", odd)' for t in transforms[:3]),
            *(
                f'{t} = Resize<mode="linear", coordinate_transformation_mode="{t}">(x, "", "", sizes)'
                for t in transforms[3:]
            ),
            *(
                f'{r} = Resize<nearest_mode="{r}", coordinate_transformation_mode="asymmetric">(x, "", twice)'
                for r in roundings
            ),
            'cubic = Resize<mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1>(x, "", twice)',
            'by_axes = Resize<axes=[3,2]>(x, "", "", box)',
            'inside = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, "", "", box)',
            'crop = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", '
            'extrapolation_value=9.0>(x, roi, "", sizes)',
            'channels_last = Resize<mode="linear">(x, "", middle)',
            'wave = Resize<mode="linear">(line, "", longer)',
        ]
    )
    scales = {"odd": floats(1, 1, 1.7, 0.6), "twice": floats(1, 1, 2, 2), "longer": floats(1, 1, 2.5)}
    scales |= {"middle": floats(1, 2, 1.5, 1), "roi": floats(0, 0, 0.25, 0.1, 1, 1, 1.2, 0.8)}
    check(body, {"x": randn(1, 2, 4, 6), "line": randn(2, 3, 5)}, sizes=ints(1, 2, 7, 3), box=ints(8, 15), **scales)


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_old_opsets(opset):
    body = f"""
        {each(REDUCTIONS + " ReduceSum", "<axes=[1,3], keepdims=0>(x)")}
        {each("Softmax LogSoftmax", "(x)")}
        lifted = Unsqueeze<axes=[0,5]>(x)
        lowered = Squeeze<axes=[5]>(lifted)
        a, b = Split<axis=3, split=[1,3]>(x)
        c, d = Split<axis=3>(x)
        clipped = Clip<max=0.9>(x)
        padded = Pad<pads=[0,0,1,0,0,0,0,2], value=-1.0>(x)
        batch = BatchNormalization(x, v, v, v, v)
        kept = Dropout<ratio=0.3>(x)
    """
    body += {
        7: "part = Slice<starts=[1], ends=[-1], axes=[3]>(x)  big = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)",
        9: 'big = Upsample(x, up)  smooth = Upsample<mode="linear">(x, up)',
        10: 'big = Resize(x, up)  smooth = Resize<mode="linear">(x, up)  small = Resize(x, down)',
    }[opset]
    constants = {"v": floats(0.5, 2), "up": floats(1, 1, 2.5, 3), "down": floats(1, 1, 0.7, 0.6)}
    check(body, {"x": np.abs(randn(2, 2, 3, 4)) + 0.1}, opset=opset, **constants)


def test_operators_newer_than_onnxruntime():
    x = randn(2, 3, 4)
    body = "a = Swish<alpha=0.5>(x)  b = Expm1(x)  c = Log1p(b)  d = Gemm<transA=1>(x, w)"
    w = randn(3, 2)
    expected = {"a": x / (1 + np.exp(-x / 2)), "b": np.expm1(x), "c": x, "d": x.swapaxes(1, 2) @ w}
    assert_same_outputs(from_onnx(make_model("float[2,3,4] x", body, opset=29, w=w)).dict_forward({"x": x}), expected)


def test_shape_arithmetic_stays_symbolic():
    body = """
        shape = Shape(x)
        size = Size(x)
        _front = Shape<end=2>(x)
        _split = Concat<axis=0>(_front, heads)
        by_head = Reshape(x, _split)
        _rows = ReduceProd(_front)
        _flat = Concat<axis=0>(_rows, minus_one)
        flat = Reshape(x, _flat)
        _tokens = Shape<start=-2, end=-1>(x)
        _count = Squeeze(_tokens)
        _steps = Range(zero, _count, one)
        positions = Gather(table, _steps)
        _window = Slice(table, origin, _tokens)
        placed = Add(x, _window)
        _half = Div(_tokens, two)
        tail = Slice(x, _half, end, axis_one)
        _wanted = Concat<axis=0>(_front, minus_one)
        _open = Equal(_wanted, minus_one)
        _target = Where(_open, one, _wanted)
        spread = Expand(_window, _target)
        _square = Concat<axis=0>(_tokens, _tokens)
        _ones = ConstantOfShape<value = float[1] {1}>(_square)
        causal = Trilu<upper=0>(_ones)
        _length = Cast<to=1>(_count)
        scaled = Div(x, _length)
        last = ArgMax<axis=1, select_last_index=1>(x)
    """
    vectors = {"heads": ints(2, -1), "minus_one": ints(-1), "origin": ints(0), "two": ints(2), "axis_one": ints(1)}
    model = make_model(
        "float[batch,tokens,6] x", body, table=randn(16, 6), end=ints(2**63 - 1), zero=0, one=1, **vectors
    )
    compiled = assert_compiles_like_reference(model, *({"x": randn(b, n, 6)} for b, n in [(1, 1), (3, 7), (2, 16)]))
    assert str(compiled.outputs[2]) == "by_head: float32[batch, tokens, 2, 3]"
    with pytest.raises(ValueError, match="'Add:placed'"):
        compiled.run({"x": randn(1, 17, 6)})


def test_images_of_any_size():
    body = """
        same = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)
        pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(x)
        back = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)
        doubled = Resize<mode="linear">(x, "", twice)
        _shape = Shape(x)
        restored = Resize(doubled, "", "", _shape)
        _mean = GlobalAveragePool(x)
        features = Flatten(_mean)
    """
    model = make_model("float[n,2,h,w] x", body, w=randn(2, 2, 3, 3), twice=floats(1, 1, 2, 2))
    assert_compiles_like_reference(model, {"x": randn(1, 2, 5, 8)}, {"x": randn(2, 2, 6, 3)})


@pytest.mark.parametrize("node", ["y = Softmax <axis=2> (x)", "y = CumSum (x, half)"])
def test_a_bad_axis_is_an_index_error(node):
    with pytest.raises(HidetIndexError, match=r"the node .* axis"):
        from_onnx(make_model("float[2,3] x", node, half=np.float32(0.5)))(symbol([2, 3]))
