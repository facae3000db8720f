"""Write fixtures/: PTX from Triton, a compiler that shares no assumption with ours. It needs no GPU.

python -m venv /tmp/triton && /tmp/triton/bin/pip install triton==3.9.0
/tmp/triton/bin/python tests/cuda_rig/make_fixtures.py
"""

import json
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr, SUM: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), SUM)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0)
        total = tl.dot(left, right, total, out_dtype=SUM)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def softmax(x, y, n, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, -float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(y + tl.program_id(0) * n + columns, powers / tl.sum(powers, 0), columns < n)


@triton.jit
def attention(q, k, v, out, n, TILE: tl.constexpr, WIDTH: tl.constexpr):
    # The scores leave one mma as an accumulator and enter the next as its left operand.
    tile = tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + tl.program_id(0) * TILE * WIDTH + tile)
    peak, mass = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, n, TILE):
        scores = tl.dot(queries, tl.trans(tl.load(k + start * WIDTH + tile)))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(weights.to(tl.float16), tl.load(v + start * WIDTH + tile), total * decay[:, None])
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
    tl.store(out + tl.program_id(0) * TILE * WIDTH + tile, total / mass[:, None])


def write(name, kernel, types, constants, multiples_of_16, warps):
    """The first line of a fixture says how to launch it."""
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    hints = {(index,): [["tt.divisibility", 16]] for index in multiples_of_16}
    source, options = ASTSource(kernel, signature, constants, hints), {"num_warps": warps, "num_stages": 3}
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), options)
    launch = {"triton": triton.__version__, "threads": 32 * warps, "shared": compiled.metadata.shared}
    # Only comments and debugging information are left out, for they hold this file's path.
    code = re.sub(r"//.*|\.(loc|file)\s.*|\$L__(tmp|func_\w+?)\d+:", "", compiled.asm["ptx"].partition(".section")[0])
    lines = [" ".join(line.split()) for line in code.splitlines() if line.strip()]
    path = Path(__file__).parent / "fixtures" / f"{name}.ptx"
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([f"// {json.dumps(launch)}", *lines, ""]))


if __name__ == "__main__":
    for name, source, result, depth in [
        ("float16", "fp16", tl.float32, 32),
        ("float16_sums", "fp16", tl.float16, 32),
        ("bfloat16", "bf16", tl.float32, 64),
        ("tf32", "fp32", tl.float32, 16),
    ]:
        types = [f"*{source}", f"*{source}", f"*{result}", "i32", "i32", "i32"]
        write(f"matmul_{name}", matmul, types, {"TILE": 64, "DEPTH": depth, "SUM": result}, [0, 1, 2, 4, 5], 4)
    write("softmax", softmax, ["*fp32", "*fp32", "i32"], {"WIDTH": 512}, [0, 1], 4)
    write("attention", attention, ["*fp16"] * 4 + ["i32"], {"TILE": 32, "WIDTH": 32}, range(5), 2)
