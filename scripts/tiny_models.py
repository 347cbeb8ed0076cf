"""Build a tiny model of any architecture by shrinking the fields of its default config, matched by name."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast

TOKENS = torch.arange(8, 248, 10).view(2, 12)
_VOCAB_SIZE = 320
_DEPTH_PATTERN = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth|num_blocks"
_MIN_DEPTH, _MAX_DEPTH = 2, 4
_MAX_WEIGHTS = 10_000_000

# The first pattern that matches the name of an integer field gives its value.
_SIZES = {
    r".*vocab(_size|_size_base|_size_per_layer_input)?": _VOCAB_SIZE,
    r".*_layer_offset": 1,
    r".*_layer_period": 2,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions": None,  # unchanged
    r"(mamba_)?(n|num|topk|num_expert)_?groups?": 1,
    r".*shared_experts|first_k_dense_replace|num_dense_layers": 1,
    r".*_experts|zero_expert_num": 4,
    r".*experts_per_tok(en)?|moe_(k|top_?k)|top_k(_experts)?|o_groups": 2,
    r"mamba_(n|num)_heads": 8,
    r".*d_head|dim_head": 16,
    r".*heads?": 4,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|mamba_headdim|d_kv|kv_channels": 16,
    r".*state(_size)?|.*chunk_size": 16,
    r"mamba_d_ssm|d_inner": 128,
    r".*_rank": 32,
    r"num_kv_shared_layers": 0,
    r"(.*_)?(hidden|intermediate|embed|embedding|ffn|ff|dff|embd|model|forward)(_.*)?": 64,
    r".*(_dims?|_channels|_width|put_size)": 64,
}
# Overrides of `_SIZES`, tried in order, for configs with other size constraints or with unset sizes.
_VARIANTS: list[dict[str, Any]] = [
    {},
    {r".*heads?": 1, r"head_dim": None, r"hidden_size": 128},
    {r".*heads?": 1, r"head_dim": 64},
    {"head_dim": 48, "num_key_value_heads": 4, "intermediate_size": 64},
    {"head_dim": 8},
    {"num_heads": 8},
    {"layer_types": ["conv", "full_attention"]},
]


@cache
def build_tokenizer() -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    byte_tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    byte_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer, eos_token="<end>")


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:150]


def save_tiny_model(model_type: str, auto_class: Any, directory: Path) -> None:
    """Save the first candidate config whose model runs and reloads correctly, or raise the first error."""
    errors = []
    for settings in _generate_candidates(AutoConfig.for_model(model_type)):
        try:
            return _save_and_verify(AutoConfig.for_model(model_type, **settings), auto_class, directory)
        except Exception as error:
            errors.append(error)
    raise errors[0]


@torch.no_grad()
def _save_and_verify(config: PreTrainedConfig, auto_class: Any, directory: Path) -> None:
    with torch.device("meta"):
        if auto_class.from_config(config).num_parameters() > _MAX_WEIGHTS:
            raise ValueError(f"the shrunk config has more than {_MAX_WEIGHTS:,} weights")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():  # zeros would hide a missing tensor
            parameter.normal_(std=0.02)
    expected = model(input_ids=TOKENS, use_cache=False).logits
    model.save_pretrained(directory)
    if not torch.allclose(
        auto_class.from_pretrained(directory)(input_ids=TOKENS, use_cache=False).logits, expected
    ):
        raise ValueError("the dense model changes when it is saved and loaded")


def _generate_candidates(default: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    for variant in _VARIANTS:
        for keep_layer_lists in (True, False):
            yield _shrink_config(default, [*variant.items(), *_SIZES.items()], keep_layer_lists)


def _shrink_config(
    config: PreTrainedConfig, sizes: list[tuple[str, Any]], keep_layer_lists: bool
) -> dict[str, Any]:
    """Return the settings that shrink `config` to `sizes`.

    With `keep_layer_lists`, per-layer lists keep one entry of each layer type; otherwise the config
    regenerates them.
    """
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    layer_count = getattr(config, "num_hidden_layers", None)
    layer_lists = {
        name: value for name, value in fields.items() if isinstance(value, list) and len(value) == layer_count
    }
    layer_types = list(map(str, zip(*layer_lists.values(), strict=True)))
    depth = min(max(len(set(layer_types)), _MIN_DEPTH), _MAX_DEPTH) if keep_layer_lists else _MAX_DEPTH
    kept_indices = sorted(
        sorted(
            range(len(layer_types)),
            key=lambda layer_index: layer_types.index(layer_types[layer_index]) != layer_index,
        )[:depth]
    )
    settings: dict[str, Any] = {}
    for index, (name, value) in enumerate(fields.items()):
        size = next((size for pattern, size in sizes if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | _shrink_config(value, sizes, keep_layer_lists)
        elif type(value) is not int and dict(sizes).get(name):
            settings[name] = size
        elif name in layer_lists and keep_layer_lists:
            settings[name] = [value[layer_index] for layer_index in kept_indices]
        elif re.fullmatch(_DEPTH_PATTERN, name):
            settings[name] = depth
        elif name == "is_decoder":
            settings[name] = True
        elif re.search(r"_(id|token_index)$", name) and isinstance(value, int | list) and value:
            is_special_token = isinstance(value, int) and value < 8
            settings[name] = value if is_special_token else _VOCAB_SIZE - 1 - index % 60
        elif value is None and "experts" in name and size:
            settings[name] = size
        elif type(value) is int and value > 0 and size is not None:
            settings[name] = size if value >= 4 else min(value, size)
    return settings
