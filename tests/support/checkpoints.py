"""Tiny Hugging Face checkpoints of language models."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_head": 2},
    "llama": LLAMA
    | {"tie_word_embeddings": True, "rope_parameters": ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
}


def write_checkpoint(folder, family, **settings):
    """A random model, which is returned, beside a tokenizer of single bytes."""
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = TEMPLATE if family == "llama" else None
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    sizes = {"vocab_size": 257, "num_hidden_layers": 2, "max_position_embeddings": 64, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(
        family, bos_token_id=256, eos_token_id=256, **sizes | FAMILIES[family] | settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for vector in (p for p in model.parameters() if p.ndim == 1):  # biases and gains start as constants
        vector.data += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder)
    return model
