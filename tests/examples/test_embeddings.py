import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import hidet
from benchmarks.small_transformer import VOCABULARY, small_transformer
from tests.support.onnx_models import run_reference
from tests.support.processes import ROOT

MODEL = small_transformer(layers=1, width=32)


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    hidet.compile(MODEL).save(folder / "model.hidet")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "cat": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding()
    tokenizer.save(str(folder / "words.json"))
    command = [
        sys.executable,
        ROOT / "examples/serving/embeddings.py",
        "model.hidet",
        "--port=0",
        "--tokenizer=words.json",
    ]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:

        def post(**request):
            with closing(HTTPConnection("127.0.0.1", int(port), timeout=120)) as connection:
                connection.request("POST", "/", json.dumps(request))
                response = connection.getresponse()
                return response.status, json.load(response)

        try:
            host, _, port = server.stdout.readline().rpartition(":")
            assert host == "listening on http://127.0.0.1"
            yield post
        finally:
            server.kill()


def embedding(sentence):
    ids = np.array([sentence])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = run_reference(MODEL, feeds)["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def test_many_callers_get_what_each_sentence_gives_alone(post):
    batches = [[np.random.randint(0, VOCABULARY, n).tolist() for n in (1 + turn, 20 - turn)] for turn in range(16)]
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(lambda batch: post(input_ids=batch), batches))
    for batch, (status, answer) in zip(batches, answers, strict=True):
        assert status == 200
        np.testing.assert_allclose(answer["embeddings"], list(map(embedding, batch)), atol=1e-5)


def test_texts_go_through_the_tokenizer(post):
    assert post(texts=["a cat", "cat"]) == post(input_ids=[[1, 2], [2]]) != post(input_ids=[[1, 2], [2, 0]])


@pytest.mark.parametrize(
    ("sentences", "cause"), [([[VOCABULARY]], "out of range"), ([[1] * 513], "513"), ([[]], "token ids"), (3, "send")]
)
def test_a_bad_request_is_told_why(post, sentences, cause):
    status, answer = post(input_ids=sentences)
    assert status == 400 and cause in answer["error"]
