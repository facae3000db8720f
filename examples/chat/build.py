"""Compile a Hugging Face checkpoint, of the Llama family or GPT-2, into one file that `chat.py` runs."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import hidet
from examples.chat.chat import FORMAT
from examples.chat.models import Decoder, load_decoder
from hidet import HidetValueError, Tensor, ops
from hidet.graph import PassContext, quant
from hidet.runtime import CompiledApp, CompiledGraph, create_compiled_app
from hidet_core import recording

PRECISIONS = ("float32", "float16", "bfloat16", "int8", "int4")
_FILES = [
    "*.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "*.jinja",
]


def context_for(precision: str) -> PassContext:
    if precision == "int4":
        return PassContext().set_precision("int8").add_quantize_rules(quant.int4_patterns())
    return PassContext().set_precision(precision)


def _compile_step(model: Decoder, capacity: int, tokens: Tensor | None) -> CompiledGraph:
    """Feed `tokens`, or else the last step's choice. `state` is that choice, and how many rows the caches hold.

    The state and the caches are updated in place, so a caller passes the same tensors to every step.
    """
    state = hidet.symbol([2], "int64")
    caches = [hidet.symbol([2, model.kv_heads, capacity, model.head_dim]) for _ in range(model.layers)]
    with recording():
        fed, updated = state[:1] if tokens is None else tokens, list(caches)
        positions = state[1:] + ops.arange(fed.shape[0], dtype="int64")
        choice = ops.argmax(model.logits(model.hidden(fed, positions, updated)[-1].unsqueeze(0)), 1)
        outputs = [ops.concat([choice, state[1:] + fed.shape[0]], 0), *updated]
    graph = hidet.trace_from(outputs, [state, *caches, *([] if tokens is None else [tokens])])
    names = ["state", *(f"cache_{layer}" for layer in range(model.layers))]
    graph.input_names[: len(names)], graph.output_names = names, [f"next_{name}" for name in names]
    graph.input_names[len(names) :] = [] if tokens is None else ["tokens"]
    return hidet.compile(graph, donate=dict(zip(names, graph.output_names, strict=True)))


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.is_file() else {}


def _attributes(folder: Path, model: Decoder) -> dict[str, Any]:
    """All that turns messages into tokens, and tokens into text."""
    if not (folder / "tokenizer.json").is_file():
        raise HidetValueError(f"{folder} has no tokenizer.json")
    settings, template = _read(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    stops = (model.config | _read(folder / "generation_config.json")).get("eos_token_id")
    special = {name: value for name, value in settings.items() if name.endswith("_token")}
    return {
        "format": FORMAT,
        "tokenizer": (folder / "tokenizer.json").read_text(),
        "chat_template": template.read_text() if template.is_file() else settings.get("chat_template"),
        "special_tokens": {name: value["content"] if type(value) is dict else value for name, value in special.items()},
        "stop_tokens": [stops] if isinstance(stops, int) else stops or [],
    }


def build_app(folder: Path, precision: str = "float32", capacity: int | None = None) -> CompiledApp:
    """`capacity` is the most tokens that a conversation can have: by default 2048, or as many as the model allows."""
    with recording():
        model = load_decoder(folder)
    attributes, capacity = _attributes(folder, model), min(2048, model.positions) if capacity is None else capacity
    if not 0 < capacity <= model.positions:
        raise HidetValueError(f"the capacity must be from 1 to the model's {model.positions} positions, not {capacity}")
    with context_for(precision):
        prefill = _compile_step(model, capacity, hidet.symbol(["tokens"], "int64"))
        decode = _compile_step(model, capacity, None)
    return create_compiled_app({"prefill": prefill, "decode": decode}, {}, {}, attributes, model.config["model_type"])


def _locate(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download  # noqa: PLC0415 - a folder needs no client

    try:
        return Path(snapshot_download(model, allow_patterns=_FILES))
    except Exception as error:  # the classes depend on which HTTP client the library uses
        raise HidetValueError(f"{model!r} is no folder, and cannot be fetched from Hugging Face: {error}") from None


def main() -> None:
    parser = ArgumentParser(prog="python -m examples.chat.build", description=__doc__)
    parser.add_argument("model", help="a folder, or a name such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-o", "--output", required=True, type=Path, help="the file to write")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="of the weights (%(default)s)")
    parser.add_argument("--capacity", type=int, help="the most tokens in a conversation (2048)")
    arguments = parser.parse_args()
    try:
        build_app(_locate(arguments.model), arguments.precision, arguments.capacity).save(arguments.output)
    except hidet.HidetError as error:
        sys.exit(f"error: {error}")
    print(f"wrote {arguments.output}: {arguments.output.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
