"""Published models against onnxruntime. They are downloaded on first use."""

import shutil

import onnx
import pytest

import hidet
from benchmarks.comparison import relative_error
from benchmarks.engines import ONNXRUNTIME
from benchmarks.models import MINILM, RESNET50, tokens

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    path = MINILM.locate()
    return hidet.compile(path), ONNXRUNTIME.load(path, 1, tmp_path_factory.mktemp("onnxruntime"))


@pytest.mark.parametrize("length", [1, 7, 128, 257])
@pytest.mark.parametrize("batch", [1, 3])
def test_one_build_of_minilm_serves_every_size(minilm, batch, length):
    compiled, reference = minilm
    # The last sentences of the batch, so that even a batch of one is padded.
    sentences = tokens([length, max(1, length // 3), max(1, length - 2)])
    feeds = {name: rows[-batch:] for name, rows in sentences.items()}
    assert feeds["input_ids"].shape == (batch, length)
    assert length == 1 or not feeds["attention_mask"].all()
    assert relative_error(compiled.run(feeds), reference.run(feeds)) <= 1e-4


def test_minilm_refuses_more_tokens_than_it_has_positions(minilm):
    compiled, reference = minilm
    with pytest.raises(hidet.HidetValueError) as caught:
        compiled.run(tokens([513]))
    (line,) = str(caught.value).splitlines()
    assert all(word in line for word in ("513", "512", "input_ids"))
    assert relative_error(compiled.run(tokens([512])), reference.run(tokens([512]))) <= 1e-4


def test_resnet50_with_its_weights_in_external_data(tmp_path):
    path = RESNET50.locate()
    weights = onnx.load(path, load_external_data=False).graph.initializer
    assert any(weight.data_location == onnx.TensorProto.EXTERNAL for weight in weights)
    (feeds,) = RESNET50.cases().values()
    assert relative_error(hidet.compile(path).run(feeds), ONNXRUNTIME.load(path, 1, tmp_path).run(feeds)) <= 1e-4


def test_resnet50_without_its_external_data(tmp_path):
    with pytest.raises(hidet.HidetError, match=r"model\.onnx\.data"):
        hidet.compile(shutil.copy(RESNET50.locate(), tmp_path))
