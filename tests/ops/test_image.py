import itertools

import numpy as np
import onnxruntime
import pytest
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

import hidet_ops as ops
from hidet_core import HidetValueError, asarray, symbol
from tests.support.operators import check_operator, family, on_torch, randn

MODES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
    "tf_crop_and_resize",
]
ROI = [0.25, -0.25, 0.75, 1.0]


def onnx_resize(x, size=None, scale_factor=None, **attributes):
    constants = {"roi": np.array([0, 0, *ROI[:2], 1, 1, *ROI[2:]], np.float32)}
    constants |= (
        {"sizes": np.array([*x.shape[:2], *size])} if size else {"scales": np.array([1, 1, *scale_factor], np.float32)}
    )
    node = helper.make_node("Resize", ["x", "roi", *(["", "sizes"] if size else ["scales"])], ["y"], **attributes)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    graph = helper.make_graph([node], "resize", *ends, [numpy_helper.from_array(v, k) for k, v in constants.items()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


@pytest.mark.parametrize("mode", MODES)
def test_every_option_agrees_with_onnxruntime(mode):
    x = randn(1, 2, 4, 5)
    methods = [
        ("nearest", rounding, False) for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ]
    methods += [("linear", "floor", False), ("cubic", "floor", False), ("cubic", "floor", True)]
    targets = [{"size": [8, 1]}, {"size": [2, 10]}, {"scale_factor": [0.5, 2.0]}, {"scale_factor": [2.0, 0.5]}]
    for (method, rounding, exclude), target in itertools.product(methods, targets):
        shared = {"coordinate_transformation_mode": mode, "extrapolation_value": 9.0, **target}
        expected = onnx_resize(
            x, mode=method, nearest_mode=rounding, cubic_coeff_a=-0.5, exclude_outside=int(exclude), **shared
        )
        found = ops.resize2d(
            asarray(x),
            method=method,
            rounding_method=rounding,
            cubic_alpha=-0.5,
            cubic_exclude=exclude,
            roi=ROI,
            **shared,
        )
        np.testing.assert_allclose(
            found.numpy(), expected, atol=1e-5, strict=True, err_msg=f"{method} {rounding} {exclude} {target}"
        )


def test_built_resizes_agree_with_torch():
    def case(torch_mode, method, mode, **target):
        corners = {"align_corners": True} if mode == "align_corners" else {}
        return (
            lambda x: ops.resize2d(
                x, method=method, coordinate_transformation_mode=mode, rounding_method="floor", **target
            ),
            lambda x: F.interpolate(x, mode=torch_mode, **corners, **target),
        )

    fn, reference = family(
        {
            "nearest": case("nearest", "nearest", "asymmetric", scale_factor=3),
            "exact": case("nearest-exact", "nearest", "tf_half_pixel_for_nn", size=(4, 7)),
            "linear": case("bilinear", "linear", "half_pixel", scale_factor=(1.7, 2.5)),
            "cubic": case("bicubic", "cubic", "align_corners", size=(7, 3)),
        }
    )
    check_operator(fn, on_torch(reference), randn(2, 2, 5, 6), shapes=[("n", 2, "h", "w")], more=[[randn(1, 2, 1, 1)]])


def test_ties_round_exactly():
    """Halving 98 elements puts output i at exactly 2i + 1/2."""
    check_operator(
        lambda x: [ops.resize2d(x, size=(1, 49), rounding_method=f"round_prefer_{way}") for way in ("floor", "ceil")],
        lambda x: [x[..., ::2], x[..., 1::2]],
        randn(1, 1, 1, 98),
    )


def test_a_float32_scale_means_the_fraction_that_was_written():
    assert ops.resize2d(symbol([1, 1, 10, 5]), scale_factor=np.array([0.7, 0.6], np.float32)).shape == (1, 1, 7, 3)


def test_integers_saturate_where_cubic_overshoots():
    x = np.array([[[[0, 0, 255, 255]]]], np.uint8)
    exact = ops.resize2d(asarray(x, dtype="float32"), size=(1, 10), method="cubic").numpy()
    assert exact.min() < -1 and exact.max() > 256
    check_operator(
        lambda x: ops.resize2d(x, size=(1, 10), method="cubic"),
        on_torch(lambda x: F.interpolate(x.float(), (1, 10), mode="bicubic").round().clamp(0, 255).byte()),
        x,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a size or a scale_factor"),
        ({"scale_factor": 0}, "must be positive"),
        ({"size": 2, "method": "area"}, "one of nearest, linear, cubic, not 'area'"),
        ({"size": 2, "roi": [0, 1]}, "roi must be 4 finite numbers"),
    ],
)
def test_errors(options, message):
    with pytest.raises(HidetValueError, match=message):
        ops.resize2d(symbol([1, 1, 4, 4]), **options)
