"""Load a tokenizer for quantization or evaluation."""

import os
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..runtime.terminal import get_first_line

_HINT = "name one with CosVQConfig(tokenizer=...) or --tokenizer"


def load_tokenizer(
    name: str | os.PathLike[str], hint: str = _HINT, **options: Any
) -> PreTrainedTokenizerBase:
    message = f"found no usable tokenizer in {name}; {hint}"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # absent or damaged files raise anything up to a bare `Exception`
        raise ValueError(f"{message} ({get_first_line(error)})") from error
    # From a config.json alone, transformers builds a tokenizer with an almost empty vocabulary.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        raise ValueError(message)
    return tokenizer
