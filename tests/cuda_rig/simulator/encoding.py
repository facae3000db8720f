"""The numbers of machine.h."""

import numpy as np

UNSIGNED, SIGNED, FLOAT, BFLOAT, TF32 = range(5)
FTZ, SAT, RELU, KEEP_NAN, PAIR, VOLATILE, TRANS, CARRY_IN, CARRY_OUT = (1 << n for n in range(9))

TYPES = {
    **{
        f"{letter}{bits}": (SIGNED if letter == "s" else UNSIGNED, bits) for letter in "bus" for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": (FLOAT, bits) for bits in (16, 32, 64)},
    "pred": (UNSIGNED, 1),
    "f16x2": (FLOAT, 16),
    "bf16": (BFLOAT, 16),
    "bf16x2": (BFLOAT, 16),
    "tf32": (TF32, 32),
}
SPACES = {"generic": 0, "global": 1, "const": 1, "shared": 2, "local": 3, "param": 4}
ROUNDINGS = {"rn": 0, "rz": 1, "rm": 2, "rp": 3, "rna": 4}

SINK = 0
_POSITIONS = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
SPECIAL_REGISTERS = {name: n for n, name in enumerate(["_", "carry flag", *_POSITIONS, "%laneid", "%warpid"])}
CONSTANTS = len(SPECIAL_REGISTERS)

INSTRUCTION = np.dtype(
    [("run", "u8"), ("executed", "u8"), ("conflicts", "u8"), ("offset", "i8"), ("registers", "u4", 16), ("rest", "V16")]
)


def window(space: str) -> int:
    """Where a state space lies among generic addresses."""
    return 0 if SPACES[space] == SPACES["global"] else SPACES[space] << 56
