"""Two families of decoders, written with `hidet.ops` from the weights of a Hugging Face checkpoint.

Each layer has one KV cache, [2, KV heads, capacity, head_dim],. A step writes the rows of its own tokens,
and tells attention how many rows are valid, so no shape depends on how full the cache is.
The layers have separate caches so that they can share their kernels: an offset into a common one would be a constant
of each layer's code.
"""

import json
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16, in which many checkpoints are stored
import numpy as np
from safetensors.numpy import load_file

import hidet
from hidet import HidetValueError, Tensor, UnsupportedError, ops


class Decoder(ABC):
    """Call its methods while recording, so that joining and converting weights is left to the compiled graph."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    table: Tensor

    def __init__(self, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        self.config, self._weights = config, weights

    @abstractmethod
    def hidden(self, tokens: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        """The last layer's output [n, width] for `tokens` [n]. Each of `caches` is replaced by its successor."""

    @abstractmethod
    def final_norm(self, x: Tensor) -> Tensor: ...

    def logits(self, x: Tensor) -> Tensor:
        head = self.table if self.config.get("tie_word_embeddings", True) else self.weight("lm_head.weight")
        return self.final_norm(x) @ ops.transpose(head)

    def weight(self, name: str) -> Tensor:
        if name not in self._weights:
            raise HidetValueError(f"the checkpoint has no weight {name!r}")
        return self._weights[name].astype("float32")

    def require(self, **settings: object) -> None:
        """Refuse a variant of the architecture. A setting that the configuration leaves out has the given value."""
        for name, value in settings.items():
            if self.config.get(name, value) != value:
                raise UnsupportedError(f"{name}={self.config[name]!r} is not supported; expected {value!r}")

    def split_heads(self, x: Tensor) -> Tensor:
        return ops.transpose(x.reshape([x.shape[0], -1, self.head_dim]), [1, 0, 2])

    def attend(self, q: Tensor, keys_and_values: Tensor, positions: Tensor, caches: list[Tensor], layer: int) -> Tensor:
        """From `q` [heads, n, head_dim] and [2 * KV heads, n, head_dim], the attended values [n, heads * head_dim]."""
        count = positions.shape[0]
        rows = keys_and_values.reshape([2, self.kv_heads, count, self.head_dim])
        cache = caches[layer] = ops.scatter_points(caches[layer], [positions], rows, axis=2)
        q, keys, length = q * self.head_dim**-0.5, cache[0].transpose(1, 2), positions[-1] + 1
        y = ops.attention(q, keys, cache[1], is_causal=True, key_lengths=length, enable_gqa=True)
        return y.transpose(0, 1).reshape([count, self.heads * self.head_dim])


class Gpt2(Decoder):
    def __init__(self, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        super().__init__(config, {name.removeprefix("transformer."): w for name, w in weights.items()})
        self.require(activation_function="gelu_new", scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        self.layers, self.positions, self.table = config["n_layer"], config["n_positions"], self.weight("wte.weight")
        self.heads = self.kv_heads = config["n_head"]
        self.head_dim = config["n_embd"] // self.heads

    def hidden(self, tokens: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        x = ops.take(self.table, tokens) + ops.take(self.weight("wpe.weight"), positions)
        for layer in range(self.layers):
            at = f"h.{layer}"
            heads = self.split_heads(self._linear(self._norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn"))
            attended = self.attend(heads[: self.heads], heads[self.heads :], positions, caches, layer)
            x = x + self._linear(attended, f"{at}.attn.c_proj")
            wide = ops.gelu(self._linear(self._norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"), approximate=True)
            x = x + self._linear(wide, f"{at}.mlp.c_proj")
        return x

    def final_norm(self, x: Tensor) -> Tensor:
        return self._norm(x, "ln_f")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        normal = ops.layer_norm(x, epsilon=self.config["layer_norm_epsilon"])
        return normal * self.weight(f"{name}.weight") + self.weight(f"{name}.bias")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return x @ self.weight(f"{name}.weight") + self.weight(f"{name}.bias")


class Llama(Decoder):
    def __init__(self, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        config = {"tie_word_embeddings": False} | config
        super().__init__(config, {name.removeprefix("model."): w for name, w in weights.items()})
        self.require(hidden_act="silu", attention_bias=False, mlp_bias=False)
        self.layers, self.positions = config["num_hidden_layers"], config["max_position_embeddings"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.table = self.weight("embed_tokens.weight")

    def hidden(self, tokens: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        x, rotated_heads = ops.take(self.table, tokens), self.heads + self.kv_heads
        angles = positions.astype("float32").unsqueeze(1) * self._frequencies()
        cos, sin = ops.cos(angles), ops.sin(angles)
        for layer in range(self.layers):
            at = f"layers.{layer}"
            projections = (f"{at}.self_attn.{part}_proj" for part in "qkv")
            heads = self.split_heads(self._linear(self._norm(x, f"{at}.input_layernorm"), *projections))
            rotated = ops.rotary_embedding(heads[:rotated_heads], cos, sin)
            keys_and_values = ops.concat([rotated[self.heads :], heads[rotated_heads:]], 0)
            attended = self.attend(rotated[: self.heads], keys_and_values, positions, caches, layer)
            x = x + self._linear(attended, f"{at}.self_attn.o_proj")
            normal = self._norm(x, f"{at}.post_attention_layernorm")
            gate, up = ops.split(self._linear(normal, f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"), 2, 1)
            x = x + self._linear(ops.silu(gate) * up, f"{at}.mlp.down_proj")
        return x

    def final_norm(self, x: Tensor) -> Tensor:
        return self._norm(x, "norm")

    def _frequencies(self) -> Tensor:
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        base = rope.get("rope_theta", self.config.get("rope_theta", 10000.0))
        frequencies = float(base) ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        match rope.get("rope_type", rope.get("type", "default")):
            case "default":
                pass
            case "llama3":  # a wave that fits few times into the trained length is slowed, and a short one is kept
                waves = frequencies * rope["original_max_position_embeddings"] / math.tau
                kept = np.interp(waves, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
                frequencies *= kept + (1 - kept) / rope["factor"]
            case other:
                raise UnsupportedError(f"rope_type={other!r} is not supported; expected 'default' or 'llama3'")
        return hidet.asarray(frequencies.astype(np.float32))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return ops.rms_norm(x, epsilon=self.config["rms_norm_eps"]) * self.weight(f"{name}.weight")

    def _linear(self, x: Tensor, *names: str) -> Tensor:
        """Several layers that read `x` are one GEMM, with their outputs side by side."""
        return x @ ops.transpose(ops.concat([self.weight(f"{name}.weight") for name in names], 0))


FAMILIES: dict[str, type[Decoder]] = {"gpt2": Gpt2, "llama": Llama}


def load_decoder(folder: Path) -> Decoder:
    files = sorted(folder.glob("*.safetensors"))
    if not files or not (folder / "config.json").is_file():
        raise HidetValueError(f"{folder} is no checkpoint: it needs config.json and a .safetensors file")
    config = json.loads((folder / "config.json").read_text())
    if (kind := config.get("model_type")) not in FAMILIES:
        raise UnsupportedError(f"model_type={kind!r} is not supported; expected one of: {', '.join(FAMILIES)}")
    weights = {name: hidet.asarray(array) for file in files for name, array in load_file(file).items()}
    return FAMILIES[kind](config, weights)
