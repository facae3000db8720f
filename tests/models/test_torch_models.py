"""Published models under `torch.compile`, against eager: tiny from their configs, and real in `make test-all`."""

import copy

import pytest
import torch
import transformers as hf
from attrs import frozen

from tests.support.marks import sampled

TOLERANCE = 1e-4
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}


def _tokens(model, batch=2, length=12):
    ids = torch.randint(3, model.config.vocab_size, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:, length * 2 // 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _image(model):
    side = getattr(model.config, "image_size", 224)
    return {"pixel_values": torch.randn(1, 3, side, side)}


def _translation(model):
    return _tokens(model) | {"decoder_input_ids": _tokens(model, length=5)["input_ids"]}


def _speech(model):
    features = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": _tokens(model, 1, 5)["input_ids"]}


@frozen
class Architecture:
    checkpoint: str
    kind: str
    tiny: dict
    inputs: object

    def load(self, real):
        torch.manual_seed(0)
        kind = getattr(hf, self.kind)
        if real:
            return kind.from_pretrained(self.checkpoint, dtype=torch.float32).eval()
        model = kind(kind.config_class(**self.tiny)).eval()
        with torch.no_grad():  # as initialised, biases are 0 and scales are 1, which would hide a lost one
            for weight in [*model.parameters(), *(b for name, b in model.named_buffers() if "running" in name)]:
                weight.add_(0.2 * torch.rand_like(weight) - 0.1)
        return model


SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "decoder_start_token_id": 1, "vocab_size": 99}
HALVES = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
MODELS = {
    "resnet": Architecture(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "image_size": 32},
        _image,
    ),
    "bert": Architecture("google-bert/bert-base-uncased", "BertModel", TINY | SPECIAL, _tokens),
    "vit": Architecture("google/vit-base-patch16-224", "ViTForImageClassification", TINY | {"image_size": 32}, _image),
    "gpt2": Architecture(
        "openai-community/gpt2", "GPT2LMHeadModel", SPECIAL | {"n_embd": 32, "n_layer": 1, "n_head": 4}, _tokens
    ),
    "t5": Architecture(
        "google-t5/t5-small",
        "T5ForConditionalGeneration",
        SPECIAL | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4},
        _translation,
    ),
    "whisper": Architecture(
        "openai/whisper-tiny",
        "WhisperForConditionalGeneration",
        SPECIAL
        | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
        | {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in HALVES.items()},
        _speech,
    ),
    "smollm2": Architecture(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", TINY | SPECIAL | {"num_key_value_heads": 2}, _tokens
    ),
}
GENERATORS = [(name, cache) for name in ("gpt2", "smollm2") for cache in ("static", "dynamic")]
sizes = pytest.mark.parametrize(
    "real", [pytest.param(False, id="tiny"), pytest.param(True, id="real", marks=pytest.mark.long)]
)


@pytest.fixture(autouse=True)
def inference():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def _compiled(function):
    return torch.compile(function, backend="hidet", fullgraph=True, options={"strict": True})


@sizes
@pytest.mark.parametrize("name", MODELS)
def test_it_matches_eager(name, real):
    model = MODELS[name].load(real)
    inputs = MODELS[name].inputs(model)
    wanted = {key: value for key, value in model(**inputs).items() if isinstance(value, torch.Tensor)}
    found = _compiled(model)(**inputs)
    assert wanted
    for key, value in wanted.items():
        assert found[key].shape == value.shape
        assert (found[key] - value).abs().max() <= TOLERANCE * value.abs().max(), key


@sizes
@pytest.mark.parametrize(("name", "cache"), sampled(GENERATORS, ("gpt2", "dynamic"), ("smollm2", "static")))
def test_greedy_generation_gives_the_same_tokens(name, cache, real):
    model = MODELS[name].load(real)
    prompt = _tokens(model, 1, 6)
    settings = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "cache_implementation": cache}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    wanted = copy.deepcopy(model).generate(**prompt, **settings)
    model.forward = _compiled(model.forward)
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    found = model.generate(**prompt, **settings)
    assert found.sequences.shape == (1, 38)
    assert found.sequences.tolist() == wanted.sequences.tolist()
    logits, expected = torch.stack(found.logits), torch.stack(wanted.logits)
    assert (logits - expected).abs().max() <= TOLERANCE * expected.abs().max()
    assert 1 <= graphs["unique_graphs"] - before <= 3
