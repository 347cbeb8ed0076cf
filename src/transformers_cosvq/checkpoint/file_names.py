"""The role of a file in a model directory, by its name."""

import re

from transformers import utils

MANIFEST_NAME = ".cosvq-manifest.json"
CONFIG_FILES = (utils.CONFIG_NAME, utils.GENERATION_CONFIG_NAME)
PROCESSOR_FILES = (
    utils.PROCESSOR_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
    utils.AUDIO_TOKENIZER_NAME,
    utils.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
)

_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|emoji)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\d+)?"
    rf"|[\w.-]+\.tiktoken|bpe\.codes|chat_template\.jinja|{utils.CHAT_TEMPLATE_DIR}/[\w. -]+\.jinja"
)
# Narrow, because these files are uploaded and a local directory may also hold "notice to tenants.txt".
_LICENSE = re.compile(
    r"(LICEN[CS]E|NOTICE|USE_POLICY|COPYING)[^/]*"
    r"|([A-Z_]+[_-](LICEN[CS]E|NOTICE|USE_POLICY|COPYING)[A-Z_-]*|(?i:licen[cs]e|notice|use_policy))(\.(txt|md))?"
)
_ANY_WEIGHTS = re.compile(r"(pytorch_)?model([.-][^/]*)?\.(safetensors|bin)(\.index[^/]*\.json)?")


def is_tokenizer_file(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name))


def is_license_file(name: str) -> bool:
    return bool(_LICENSE.fullmatch(name))


def make_license_name(prefix: str, name: str) -> str:
    """Return a second name for the licence file `name`, for where another file has that one."""
    stem, dot, extension = name.partition(".")
    return f"{prefix}_{stem.upper()}{dot}{extension}"


def is_weight_file(name: str) -> bool:
    """Return whether transformers could load `name` as weights or as their index."""
    return bool(_ANY_WEIGHTS.fullmatch(name))


def is_variant_file(name: str, variant: str | None) -> bool:
    """Return whether `save_pretrained(variant=variant)` writes weights or an index under `name`."""
    infix = re.escape(f".{variant}") if variant else ""
    pattern = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    return bool(re.fullmatch(pattern, name))
