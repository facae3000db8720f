import numpy as np
import pytest

from hidet import ops
from tests.support.gpus import compile_for_gpu, machine_code

ROWS = {
    "softmax": lambda x: ops.softmax(x * 4, -1),
    "logsoftmax": lambda x: ops.logsoftmax(x, -1),
    "layer_norm": lambda x: ops.relu(ops.layer_norm(x + 8)),
    "rms_norm": lambda x: ops.rms_norm(x * 128) * 2,
}


@pytest.mark.parametrize(
    ("length", "dtype"), [(1, "float32"), (13, "float32"), (768, "float16"), (2050, "float32"), (16392, "bfloat16")]
)
@pytest.mark.parametrize("name", ROWS)
def test_rows_of_a_fixed_length(check, name, length, dtype):
    def whole_numbers(x):  # so that the prologues round nothing
        x[...] = np.round(x.astype(float) * 2)

    compiled = check(ROWS[name], [["n", length]], [{"n": 1}, {"n": 5}, {"n": 0}], dtype, edit=whole_numbers)
    assert len(compiled.kernels) == 1


@pytest.mark.parametrize("name", ROWS)
def test_one_build_serves_every_length(check, name):
    check(ROWS[name], [[2, 3, "m"]], [{"m": m} for m in (0, 1, 33, 512, 513, 1500)])


def test_several_axes_are_one_row(check):
    check(lambda x: ops.group_norm(x, 2), [[3, 4, 5, 6]])
    check(lambda x: ops.layer_norm(x, 2), [[3, "a", 8]], [{"a": 3}, {"a": 70}])


def test_masked_and_nan_rows(check):
    def spoil(x):
        x[0], x[1, 1:], x[2, 7], x[3, 2] = -np.inf, -np.inf, np.nan, 3e38

    check(lambda x: ops.softmax(x, 1), [[5, "m"]], [{"m": 40}, {"m": 600}], edit=spoil)


def test_a_row_in_registers_is_read_16_bytes_at_a_time():
    compiled = compile_for_gpu(lambda x, w: ops.layer_norm(x) * w, [["n", 768], [768]], "float16", arch="sm_80")
    (opcodes,) = machine_code(compiled, "layer_norm")
    assert {opcode for opcode in opcodes if opcode[:2] in ("LD", "ST")} == {"LDG.E.128.CONSTANT", "STG.E.128"}
