"""The chat example against transformers: on tiny random checkpoints, and on published ones as `long` tests."""

import json
import shutil
import textwrap
from itertools import islice

import numpy as np
import pytest
import torch
import transformers

import hidet
from benchmarks.generators import CHECKPOINTS, checkpoint
from examples.chat.build import build_app
from examples.chat.chat import Chat, Generator
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.manual import blocks_of
from tests.support.processes import ROOT, Sandbox

CAPACITY = 48


def regret(model, prompt, tokens):
    """How far below the model's best logit the chosen ones are at worst, in standard deviations of the logits."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    return float(((logits.amax(1) - logits[range(len(tokens)), tokens]) / logits.std(1)).max())


@pytest.fixture(scope="module", params=FAMILIES)
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = write_checkpoint(folder, request.param)
    build_app(folder, capacity=CAPACITY).save(folder / "app.hidet")
    return folder, model, hidet.runtime.load_compiled_app(folder / "app.hidet")


def test_generation_follows_transformers_until_the_caches_are_full(built):
    _, model, app = built
    generator, first = Generator(app), list(range(10, 21))
    for prompt in first, first, [*first[:4], 7, 8, 9], [5], list(range(CAPACITY)):
        tokens = list(generator.generate(prompt))
        assert len(prompt) + len(tokens) == CAPACITY + 1
        assert regret(model, prompt, tokens) < 1e-4
    for prompt in [], [1] * (CAPACITY + 1):
        with pytest.raises(hidet.HidetValueError, match=f"from 1 to {CAPACITY} tokens"):
            next(generator.generate(prompt))


def test_the_loop_of_the_generation_page(built):
    _, model, app = built
    prefill, decode, prompt = app.graphs["prefill"], app.graphs["decode"], [3, 4, 5]
    inputs = [hidet.zeros(spec.shape, spec.dtype) for spec in decode.inputs]
    prefill.run_async([*inputs, np.array(prompt)])
    scope = {"decode": decode, "inputs": inputs, "state": inputs[0].numpy()}
    (block,) = blocks_of("generation")
    exec("def tokens():\n" + textwrap.indent(block, "    "), scope)
    assert regret(model, prompt, [scope["state"].item(0), *islice(scope["tokens"](), 8)]) < 1e-4


def test_the_graphs_share_their_weights_and_copy_no_cache(built):
    prefill, decode = built[2].graphs.values()
    large = [{w.storage.address for w in graph.weights if w.nbytes > 1024} for graph in (prefill, decode)]
    assert large[0] == large[1] != set()
    sizes = [
        y.shape for graph in (prefill, decode) for step in graph.kernels if step.name == "copy" for y in step.outputs
    ]
    assert set(sizes) <= {(2,)}


def test_chat_answers_as_transformers_does_without_importing_it(built, tmp_path):
    folder, model, _ = built
    tokenizer, messages, expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder), [], ""
    for text in "Hi", "é?":
        messages.append({"role": "user", "content": text})
        text = tokenizer.apply_chat_template(messages, tokenize=False) if tokenizer.chat_template else text
        prompt = torch.tensor([tokenizer.encode(text)])
        tokens = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
        # The bytes of an unfinished character are never shown.
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")}
        )
        expected += messages[-1]["content"] + "\n"
    for name in "torch", "transformers":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    script = shutil.copy(ROOT / "examples/chat/chat.py", tmp_path)
    assert Sandbox(tmp_path).run(script, folder / "app.hidet", "Hi", "é?", "--max-tokens", "6").stdout == expected


@pytest.mark.long
@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.1), ("bfloat16", 0.1), ("int4", 1.2)])
def test_narrow_weights_choose_nearly_the_best_tokens(tmp_path, precision, limit):
    model = write_checkpoint(tmp_path, "llama", tie_word_embeddings=False, num_key_value_heads=4, rope_parameters=None)
    tokens = list(islice(Generator(build_app(tmp_path, precision)).generate([3, 4, 5]), 12))
    assert regret(model, [3, 4, 5], tokens) < limit


def test_what_is_not_supported_is_refused(built, tmp_path):
    folder = shutil.copytree(built[0], tmp_path / "changed")
    with pytest.raises(hidet.HidetValueError, match="from 1 to the model's 64 positions, not 65"):
        build_app(folder, capacity=65)
    config = json.loads((folder / "config.json").read_text())
    for change in {"model_type": "t5"}, {"hidden_act": "relu", "activation_function": "relu"}:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(hidet.UnsupportedError, match=r"'(t5|relu)' is not supported"):
            build_app(folder)
    with pytest.raises(hidet.HidetValueError, match="is no checkpoint"):
        build_app(tmp_path)
    with pytest.raises(hidet.HidetValueError, match="expected a chat app of format 1, not None"):
        Generator(hidet.runtime.create_compiled_app({}, {}, {}, {}))


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_published_model(name):
    folder = checkpoint(name)
    app, tokenizer = build_app(folder), transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = question = "What is the capital of France?"
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
    prompt = torch.tensor([tokenizer.encode(text)])
    tokens = model.generate(prompt, max_new_tokens=16, do_sample=False)[0, prompt.shape[1] :]
    assert "".join(Chat(app).reply(question, 16)) == tokenizer.decode(tokens, skip_special_tokens=True)
