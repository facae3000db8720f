"""Build a graph by hand, optimise it, compile it once, and run it at several sizes.

Run it with `python examples/flow_graph.py`.
"""

import numpy as np

import hidet
from hidet import ops

# An operator on concrete tensors computes at once.
w1, b1, w2 = hidet.randn([64, 256], stddev=0.1), hidet.randn([256]), hidet.randn([256, 10], stddev=0.1)

# On a symbol it only records. A name in a shape is a size that stays free.
x = hidet.symbol(["batch", 64])
y = ops.softmax(ops.relu(x @ w1 + b1) @ w2, axis=1)
graph = hidet.trace_from(y, [x])
print(graph)

# `optimize` knows no hardware. `build` packs the weights, fuses operators and compiles for this machine.
compiled = hidet.graph.optimize(graph).build()
print(f"\n{len(graph.nodes)} operators became {len(compiled.kernels)} kernels, with their C in {compiled.source_dir}")
for kernel in compiled.kernels:
    print(f"  {kernel.name}, from the plugin {kernel.provider}")

for batch in 1, 37:
    data = hidet.randn([batch, 64])
    scores = np.exp(np.maximum(data.numpy() @ w1.numpy() + b1.numpy(), 0) @ w2.numpy())
    np.testing.assert_allclose(compiled(data).numpy(), scores / scores.sum(axis=1, keepdims=True), rtol=1e-4)
    print(f"batch {batch} matches NumPy")
