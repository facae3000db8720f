"""The models of the benchmark, and their inputs. Nothing is written into the checkout."""

# ruff: noqa: PLC0415

import contextlib
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import platformdirs
from attrs import frozen

from benchmarks.engines import Arrays
from benchmarks.errors import BenchmarkError, DownloadError

_PROBE_SECONDS = 5


@frozen
class Model:
    """`locate` gives the .onnx file, making it if need be. Every one of `cases` runs on the same build."""

    name: str
    locate: Callable[[], Path]
    cases: Callable[[], dict[str, Arrays]]


def fetch(repository: str, file: str) -> Path:
    """A file from Hugging Face, or from the local copy if there is one."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    try:
        # The download retries for minutes, and this does not.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=_PROBE_SECONDS)
        print(f"Fetching {file} of {repository} from Hugging Face", file=sys.stderr)
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # the classes depend on which HTTP client this version of the library uses
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DownloadError(f"cannot fetch {repository} from Hugging Face ({cause})") from None


def tokens(lengths: Sequence[int], vocabulary: int = 30522) -> Arrays:
    """A batch for a BERT-like model: random sentences of these lengths, padded to the longest."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1, vocabulary, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def _image() -> Arrays:
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def _export_resnet50(path: Path) -> None:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise BenchmarkError(f"exporting ResNet-50 needs {error.name}; `make bench` installs it") from None
    fetch("microsoft/resnet-50", "config.json")
    folder = fetch("microsoft/resnet-50", "model.safetensors").parent
    model = transformers.AutoModelForImageClassification.from_pretrained(folder, dtype=torch.float32).eval()
    example = tuple(map(torch.from_numpy, _image().values()))
    print("Exporting ResNet-50, once", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(
            model, example, path, input_names=list(_image()), output_names=["logits"], external_data=True, verbose=False
        )


def _exported(name: str, export: Callable[[Path], None]) -> Path:
    """The model and its side file appear together, by renaming their folder, so an interrupted export is redone."""
    path = platformdirs.user_cache_path("hidet-benchmarks") / name / "model.onnx"
    if not path.exists():
        path.parents[1].mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parents[1]) as scratch:
            (draft := Path(scratch, name)).mkdir()
            export(draft / path.name)
            if not path.exists():  # another process may have finished first
                draft.rename(path.parent)
    return path


MINILM = Model(
    "minilm",
    lambda: fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    lambda: {f"{length} tokens": tokens([length]) for length in (16, 128)},
)
RESNET50 = Model("resnet50", lambda: _exported("resnet50", _export_resnet50), lambda: {"1x3x224x224": _image()})

MODELS = {model.name: model for model in (MINILM, RESNET50)}


def _random_feeds(path: Path, shapes: Mapping[str, Sequence[int]]) -> Arrays:
    import onnx

    try:
        graph = onnx.load(path, load_external_data=False).graph
    except Exception as error:  # protobuf's own classes
        raise BenchmarkError(f"cannot read {path}: {error}") from None
    weights = {tensor.name for tensor in graph.initializer}
    declared = {value.name: value.type.tensor_type for value in graph.input if value.name not in weights}
    named: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in declared:
            raise BenchmarkError(f"{path} has no input {name!r}; its inputs are: {', '.join(declared)}")
        named |= {d.dim_param: size for d, size in zip(declared[name].shape.dim, shape, strict=False) if d.dim_param}

    random, feeds = np.random.default_rng(0), {}
    for name, kind in declared.items():
        if not kind.elem_type:
            raise BenchmarkError(f"the input {name!r} of {path} is not a tensor")
        shape = shapes.get(
            name, [d.dim_value if d.dim_value > 0 else named.get(d.dim_param, 1) for d in kind.shape.dim]
        )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        # Ones are valid both as indices and as a mask.
        feeds[name] = np.asarray(np.ones(shape) if dtype.kind in "biu" else random.standard_normal(shape), dtype)
    return feeds


def from_file(path: Path, shapes: Mapping[str, Sequence[int]]) -> Model:
    """Any ONNX model, on made-up inputs. A dynamic size that `shapes` does not give, even by its name, is 1."""

    def cases() -> dict[str, Arrays]:
        feeds = _random_feeds(path, shapes)
        return {" ".join(f"{name}={'x'.join(map(str, x.shape))}" for name, x in feeds.items()): feeds}

    return Model(path.name, lambda: path, cases)
