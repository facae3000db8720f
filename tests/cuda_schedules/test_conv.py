import pytest

from hidet import ops
from tests.support.gpus import compile_for_gpu, machine_code, settings, source, spilled_bytes
from tests.support.marks import sampled

# (input, weight, settings)
CASES = {
    "3x3": (["n", 16, 9, 7], [24, 16, 3, 3], {"padding": 1}),
    "first layer": (["n", 3, 19, 19], [8, 3, 7, 7], {"stride": 2, "padding": 3}),
    "pointwise": (["n", 40, 5, 5], [13, 40, 1, 1], {"stride": 2}),
    "groups": (["n", 10, 8, 9], [6, 5, 3, 2], {"groups": 2, "dilations": (2, 1), "padding": (0, 1, 2, 0)}),
    "any size": (["n", 8, "w"], [8, 8, 3], {"padding": 2}),
    "one pixel": (["n", 20, 1, 1], [9, 20, 1, 1], {}),
    "four pixels": ([1, 5, 2, 2], [9, 5, 3, 3], {"padding": 1}),
    "3d": ([1, 8, 4, 5, 4], [16, 8, 2, 3, 3], {"padding": 1}),
}
SIZES = [{"n": 1, "w": 1}, {"n": 3, "w": 29}, {"n": 0, "w": 5}]


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.long)])
@pytest.mark.parametrize("case", CASES)
def test_convolutions(check, case, dtype):
    x, w, options = CASES[case]
    check(lambda x, w: ops.conv(x, w, **options), [x, w], SIZES, dtype)


@pytest.mark.parametrize(
    ("dtype", "mma", "parts"), [("float32", None, 2), ("float32", "mma", None), ("bfloat16", None, 3)]
)
def test_a_block_stays_channels_last(check, dtype, mma, parts):
    def block(x, first, each, last):
        y = ops.max_pool2d(ops.relu(ops.conv2d(x, first, padding=1)), 2, 2, 0)
        return ops.conv2d(ops.conv2d(y, each, padding=1, groups=16), last) + y

    with settings(mma, parts):
        shapes = [[2, 8, 10, 10], [16, 8, 3, 3], [16, 1, 3, 3], [16, 16, 1, 1]]
        compiled = check(block, shapes, dtype=dtype, tolerance=mma and 2e-3)
    moves = [kernel.inputs[0].shape for kernel in compiled.kernels if kernel.name.startswith("transpose")]
    assert set(moves) <= set(map(tuple, shapes))  # the graph's own inputs, and nothing in between
    assert ("hidet_mma" in source(compiled)) == (dtype != "float32" or mma == "mma")


@pytest.mark.parametrize("arch", sampled(["sm_80", "sm_89", "sm_90"], "sm_89"))
def test_the_machine_code(arch):
    shapes = [[32, 128, 28, 28], [128, 128, 3, 3]]
    compiled = compile_for_gpu(lambda x, w: ops.conv2d(x, w, padding=1), shapes, "float16", arch=arch)
    (opcodes,) = machine_code(compiled, "conv")
    assert "HMMA.16816.F32" in opcodes
    assert {opcode[-3:] for opcode in opcodes if opcode.startswith(("LDG.", "LDGSTS"))} == {"128"}
    assert not any(spilled_bytes(compiled).values())


def test_a_weight_that_is_an_input_is_copied_only_if_its_layout_differs(check):
    def kernels(shape, to_oihw):
        def fn(x, w):
            return ops.conv2d(x.transpose([0, 3, 1, 2]), w.transpose(to_oihw), padding=1).transpose([0, 2, 3, 1])

        compiled = check(fn, [[1, 5, 5, 8], shape], dtype="float16")
        assert "cp_async<16>" in source(compiled)
        return len(compiled.kernels)

    as_given, from_ohwi = [0, 1, 2, 3], [0, 3, 1, 2]
    assert (kernels([16, 8, 3, 3], as_given), kernels([16, 8, 1, 1], as_given)) == (2, 1)
    assert kernels([16, 3, 3, 8], from_ohwi) == 1
