"""A transformer block whose weights are split among processes, compiled. Run it with

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import hidet

WIDTH, HEAD = 64, 16


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        # A rank has only some of the heads, so their number is left open.
        q, k, v = (
            layer(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    # The ranks of one machine share its cores.
    hidet.option.num_threads(max(1, hidet.option.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))

    torch.manual_seed(0)
    block, x = Block().eval(), torch.randn(2, 12, WIDTH)
    with torch.no_grad():
        expected, whole = block(x), sum(weight.numel() for weight in block.parameters())
        by_columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        parallelize_module(block, mesh, by_columns | {"output": RowwiseParallel(), "down": RowwiseParallel()})
        found = torch.compile(block, backend="hidet", fullgraph=True, options={"strict": True})(x)

    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    own = sum((w.to_local() if hasattr(w, "to_local") else w).numel() for w in block.parameters())
    print(f"rank {dist.get_rank()} holds {own} of {whole} weights, and matches the unsharded block\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
