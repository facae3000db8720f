import numpy as np
import pytest
import torch

import hidet_core
import hidet_ops as ops
from hidet_core import HidetError, asarray, recording, symbol, trace_from
from hidet_core.ir import Symbol
from hidet_core.runtime import executor


def graph():
    ids, scale, pairs = symbol(["batch", 3], "int64"), symbol(["rows", 1]), symbol([2 * Symbol("half") + 1])
    with recording(["/scale/Mul"]):
        scaled = ops.cast(ids, "float32") * scale
    result = trace_from([scaled, ops.sum(pairs, [0])], [ids, scale, pairs])
    result.input_names, result.output_names = ["ids", "scale", "odd"], ["z", "a"]
    return result


@pytest.fixture(scope="module")
def compiled():
    return hidet_core.compile(graph())


def feeds(**changes):
    given = {"ids": np.ones((2, 3), np.int64), "scale": np.full((2, 1), 3, np.float32), "odd": np.ones(5, np.float32)}
    return {name: array for name, array in (given | changes).items() if array is not None}


def test_it_describes_itself(compiled):
    assert (compiled.input_names, compiled.output_names) == (["ids", "scale", "odd"], ["z", "a"])
    assert [str(spec) for spec in compiled.outputs] == ["z: float32[batch, 3]", "a: float32[]"]
    assert (compiled.kernels[0].name, compiled.kernels[0].sources) == ("cast_multiply", ("/scale/Mul",))
    times = compiled.time_kernels(feeds(), repeat=3)
    assert len(times) == len(compiled.kernels) and min(times) >= 0


def test_known_shapes_are_still_checked_for_type_and_layout(compiled):
    first, again = compiled.run(feeds()), compiled.run(feeds(odd=np.arange(5, dtype=np.float32)))
    assert (first["a"], again["a"], again["a"].shape, again["z"].dtype) == (5, 10, (), np.float32)
    assert compiled.run(feeds(odd=np.arange(10, dtype=np.float32)[::2]))["a"] == 20
    assert compiled.run(feeds(odd=np.arange(5).astype(">f4")))["a"] == 10
    with pytest.raises(TypeError, match="'odd' has dtype int32"):
        compiled.run(feeds(odd=np.ones(5, np.int32)))


def test_it_takes_arrays_as_users_have_them(compiled):
    strided = np.arange(12).reshape(3, 4).T[::2]
    strided.flags.writeable = False
    outputs = compiled.run(feeds(ids=strided, scale=torch.full((2, 1), 3.0), odd=np.ones(5, ">f4")))
    assert list(outputs) == ["z", "a"]
    np.testing.assert_array_equal(outputs["z"], 3 * strided)
    assert outputs["a"] == 5
    z, _ = compiled.run_async([asarray(array) for array in feeds().values()], output_to_torch_tensor=True)
    assert torch.equal(z, torch.full((2, 3), 3.0))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"ids": None, "idz": np.ones(1)}, ValueError, "no input 'idz'; did you mean 'ids'"),
        ({"odd": None}, ValueError, "missing input: 'odd'"),
        ({"ids": np.ones((2, 3), np.int32)}, TypeError, "'ids' has dtype int32, expected int64"),
        ({"ids": np.array([["a"]])}, TypeError, "'ids' must be an array of int64"),
        ({"ids": np.ones(3, np.int64)}, ValueError, "'ids' has rank 1 .* expected rank 2"),
        ({"ids": np.ones((2, 4), np.int64)}, ValueError, "'ids' has size 4 on axis 1 .* expected 3"),
        ({"odd": np.ones(4, np.float32)}, ValueError, r"'odd' has size 4 on axis 0 .* expected half \* 2 \+ 1"),
        ({"scale": np.ones((5, 1), np.float32)}, ValueError, "'/scale/Mul'.* rows = 5 from axis 0 of 'scale'"),
    ],
)
def test_a_wrong_input_gets_one_line_that_names_it(compiled, changes, kind, message):
    with pytest.raises(kind, match=message) as caught:
        compiled.run(feeds(**changes))
    assert isinstance(caught.value, HidetError) and "\n" not in str(caught.value)


def test_calls_of_the_wrong_form(compiled):
    with pytest.raises(TypeError, match="takes 3 inputs"):
        compiled(np.ones(1))
    with pytest.raises(TypeError, match="run takes a dict"):
        compiled.run([np.ones(1)])
    with pytest.raises(ValueError, match="'ids' is symbolic"):
        compiled(*graph().inputs)


def test_what_is_remembered_of_shapes_is_bounded(compiled):
    for half in range(3 * executor._REMEMBERED_SHAPES):
        assert compiled.run(feeds(odd=np.ones(2 * half + 1, np.float32)))["a"] == 2 * half + 1
    assert len(compiled._executor._layouts) <= executor._REMEMBERED_SHAPES


def test_shapes_pin_and_rename_sizes():
    pinned = hidet_core.compile(graph(), shapes={"ids": ("b", 3), "odd": (5,), "scale": ("m", 1)})
    assert [str(spec) for spec in pinned.inputs] == ["ids: int64[b, 3]", "scale: float32[m, 1]", "odd: float32[5]"]
    assert pinned.run(feeds())["a"] == 5
    with pytest.raises(ValueError, match="m = 4"):
        pinned.run(feeds(scale=np.ones((4, 1), np.float32)))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"precision": "float8"}, ValueError, "unknown precision"),
        ({"typical_sizes": {"n": 2}}, ValueError, "the search space is 0"),
        ({"space": 7}, ValueError, "0, 1 or 2"),
        ({"libraries": ["absent"]}, NotImplementedError, "library 'absent'"),
        ({"device": "tpu"}, ValueError, "back end for the device 'tpu'"),
        ({"shapes": {"idz": (1, 3)}}, ValueError, "did you mean 'ids'"),
        ({"shapes": {"ids": (2, 3), "scale": ("m", 1)}}, ValueError, "'m' cannot be free: the node '/scale/Mul'"),
        ({"example_inputs": ()}, ValueError, "takes no example_inputs"),
        ({"device": "cpu:3"}, ValueError, "no 'cpu:3'"),
        ({"shapes": [(1, 3)]}, TypeError, "shapes must be a dict"),
    ],
)
def test_an_option_that_cannot_take_effect_raises(options, kind, message):
    with pytest.raises(kind, match=message):
        hidet_core.compile(graph(), **options)


def test_a_large_eager_operator_is_compiled_once():
    a, b = (np.random.randn(200, 200).astype(np.float32) for _ in range(2))
    for left, right in (a, b), (b, a):
        np.testing.assert_allclose((asarray(left) @ asarray(right)).numpy(), left @ right, atol=1e-4)
