"""Speech and translation models, exported with dynamic axes, against onnxruntime. They are downloaded on first use."""

import numpy as np
import onnx
import pytest

import hidet
from benchmarks.models import fetch, tokens
from tests.support.onnx_models import assert_same_outputs, make_model, randn, run_reference

pytestmark = pytest.mark.long


def exported(path, repository, kind, example, free, **options):
    """`free` names the axes of each input."""
    import torch  # noqa: PLC0415 - collecting the tests should not load it

    from benchmarks.torch_models import Plain, pretrained  # noqa: PLC0415

    fetch(repository, "config.json")
    module = Plain(pretrained(kind, fetch(repository, "model.safetensors").parent, **options), example, "logits")
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=["logits"],
        dynamic_shapes=(tuple(dict(enumerate(axes)) for axes in free),),
        verbose=False,
    )
    return path


def assert_one_build_serves(path, *runs):
    compiled = hidet.compile(path)
    for feeds in runs:
        expected = run_reference(path, feeds)
        assert_same_outputs(compiled.run(feeds), expected, rtol=0, atol=1e-3)


def test_wav2vec2(tmp_path):
    example, free = {"input_values": randn(2, 4000)}, [("batch", "samples")]
    path = exported(tmp_path / "model.onnx", "facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", example, free)
    assert_one_build_serves(path, *({"input_values": randn(*shape)} for shape in [(1, 16000), (2, 5001), (1, 400)]))


def test_t5(tmp_path):
    def feeds(lengths, decoded):
        source, target = tokens(lengths), tokens([decoded] * len(lengths))["input_ids"]
        return {
            "input_ids": source["input_ids"],
            "attention_mask": source["attention_mask"],
            "decoder_input_ids": target,
        }

    free = [("batch", "length"), ("batch", "length"), ("batch", "decoded")]
    # torch cannot export this model's calls of scaled_dot_product_attention.
    options = {"use_cache": False, "attn_implementation": "eager"}
    kind, example = "T5ForConditionalGeneration", feeds([7, 5], 3)
    path = exported(tmp_path / "model.onnx", "google-t5/t5-small", kind, example, free, **options)
    assert_one_build_serves(path, feeds([20], 9), feeds([150, 4, 31], 2), feeds([1], 1))


def test_a_weight_of_more_than_2_gb(tmp_path):
    """Its external data file is sparse but for the last row, which lies beyond what 32 bits can address."""
    rows, last = 2**19 + 3, randn(1024)
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    model = make_model("int64[n] ids", "y = Gather(table, ids)")
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, 1024])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    found = hidet.compile(tmp_path / "model.onnx").run({"ids": np.array([-1, 0])})
    np.testing.assert_array_equal(found["y"], [last, np.zeros(1024)])
