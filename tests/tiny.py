"""Tiny random models, a tokenizer and text, generated offline."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SHARED_KEYS = {  # for gemma4_text: later blocks read the keys and values of earlier ones
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
}
_WORDS = [
    "the",
    "a",
    "river",
    "stone",
    "light",
    "seven",
    "runs",
    "under",
    "over",
    "quiet",
    "north",
    "code",
    "table",
    "why",
    "and",
    "of",
]
_SIZES = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
    "initializer_range": 0.08,
}


def make_tiny_tokenizer(chat=False):
    """Return a byte-level tokenizer with one token per byte and an EOS token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=CHAT_TEMPLATE if chat else None
    )


def make_tiny_model(model_type="llama", dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SIZES | overrides))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # with zero biases, dropping a bias would go undetected
            torch.nn.init.normal_(parameter, std=0.05)
    return model.to(dtype).eval()


def save_tiny_model(directory, model_type="llama", chat=False, **options):
    make_tiny_model(model_type, **options).save_pretrained(directory)
    make_tiny_tokenizer(chat).save_pretrained(directory)
    return directory


def make_tiny_texts(count=24, words=60, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=words)) + "." for _ in range(count)]
