"""Floats of 8 bits or fewer, integers of 4 and 2, and bit casts."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import hidet_core
from hidet_core import UnsupportedError
from hidet_onnx import from_onnx
from hidet_onnx.narrow import NARROW_TYPES
from tests.support.onnx_models import assert_compiles_like_reference, floats, ints, make_model, randn

FLOATS = {number: kind for number, kind in NARROW_TYPES.items() if kind.is_float() and "e8m0" not in kind.name}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("number", FLOATS, ids=lambda number: FLOATS[number].name)
def test_every_value_and_tie_and_their_neighbours_round_as_in_numpy(number, saturate):
    kind = FLOATS[number]
    values = np.arange(1 << kind.bits, dtype=np.uint8).view(kind.numpy).astype(np.float32)
    finite = np.unique(values[np.isfinite(values)])
    marks = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, finite * 1.25, floats(-0.0, np.inf, -np.inf, 1e30)])
    x = np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, -np.inf), values[np.isnan(values)]])
    model = make_model("float[n] x", f"_small = Cast<to={number}, saturate={saturate}>(x)  y = Cast<to=1>(_small)")
    expected = (np.clip(x, finite[0], finite[-1]) if saturate else x).astype(kind.numpy).astype(np.float32)
    found = from_onnx(model)(x).numpy()
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ('round_mode="up"', [2.0**-127, 1, 2, 2, 4, 2.0**127]),
        ('round_mode="down"', [2.0**-127, 1, 1, 1, 2, 2.0**127]),
        ('round_mode="nearest", saturate=0', [np.nan, 1, 1, 2, 4, np.nan]),
    ],
)
def test_rounding_to_a_power_of_two(settings, expected):
    model = make_model("float[6] x", f"_power = Cast<to=24, {settings}>(x)  y = Cast<to=1>(_power)", opset=24)
    np.testing.assert_array_equal(from_onnx(model)(floats(0, 1, 1.0000001, 1.5, 3.9999998, np.inf)).numpy(), expected)


def test_four_bit_weights_in_external_data_and_eight_bit_activations(tmp_path):
    body = """
        _rows = Transpose(w)
        _w = DequantizeLinear<axis=0, block_size=2>(_rows, scales)
        _small = QuantizeLinear(x, step, zero)
        _x = DequantizeLinear(_small, step, zero)
        y = MatMul(_x, _w)
    """
    constants = {"scales": randn(3, 3), "step": np.float32(0.01), "zero": np.zeros((), ml_dtypes.float8_e4m3fn)}
    model = make_model("float[n,5] x", body, w=np.arange(-8, 7).reshape(3, 5).astype(ml_dtypes.int4), **constants)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_compiles_like_reference(tmp_path / "model.onnx", {"x": 3 * randn(4, 5)})


@pytest.mark.parametrize(
    ("inputs", "body", "cause"),
    [
        ("", "y = Add(w, w)", "input 0 \\('w'\\) is float8_e5m2, which only casts and quantisation read"),
        ("float8e5m2[2] x", "y = Cast<to=1>(x)", "the input 'x': its type is float8_e5m2"),
        ("", "y = Concat<axis=0>(w, codes)", "is float8_e5m2"),
    ],
)
def test_codes_are_never_taken_for_numbers(inputs, body, cause):
    model = make_model(inputs, body, w=np.ones(2, ml_dtypes.float8_e5m2), codes=np.ones(2, np.uint8))
    with pytest.raises(UnsupportedError, match=cause):
        hidet_core.compile(model)


def test_bit_casts_keep_every_bit():
    body = "a = BitCast<to=1>(i)  b = BitCast<to=12>(a)  c = BitCast<to=7>(d)  e = BitCast<to=4>(h)"
    feeds = {"i": ints(0x7FC01234, -(2**31), 1, -1).astype(np.int32), "d": np.array([-0.0, 1e-310, np.pi])}
    feeds["h"] = floats(-0.0, 6e-8, -3, np.inf).astype(np.float16)
    model = make_model("int32[4] i, double[3] d, float16[4] h", body, opset=26)
    eager = {name: y.numpy() for name, y in from_onnx(model).dict_forward(feeds).items()}
    for outputs in eager, hidet_core.compile(model).run(feeds):
        assert [y.dtype.name for y in outputs.values()] == ["float32", "uint32", "int64", "uint16"]
        assert [y.tobytes() for y in outputs.values()] == [feeds[name].tobytes() for name in "iidh"]
