"""Tokenize streamed text and split it into windows. The tokens equal those of the concatenated text."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

# Characters of context that the tokenizer gets on each side of a split point.
_CONTEXT_CHARACTERS = 4096
_MAX_SPLIT_ATTEMPTS = 32


def stream_tokens(pieces: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[int]:
    """Yield the tokens of `"".join(pieces)`, preceded by the BOS token if `tokenizer` adds one.

    Text is split only where the tokens before the split do not depend on the text after it. Each segment is
    tokenized with the previous one as a prefix, because many tokenizers treat the start of a text specially.
    """

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    probe = tokenizer("a", return_special_tokens_mask=True)
    yield from probe["input_ids"][: probe["special_tokens_mask"].index(0)]

    prefix, pending = "", ""
    for piece in pieces:
        pending += piece
        if len(pending) < 4 * _CONTEXT_CHARACTERS:
            continue
        tokens = encode(prefix + pending)
        last_split = len(pending) - _CONTEXT_CHARACTERS
        for split in range(last_split, last_split - _MAX_SPLIT_ATTEMPTS, -1):
            leading_tokens = encode(prefix + pending[:split])
            if tokens[: len(leading_tokens)] == leading_tokens:
                yield from leading_tokens[len(encode(prefix)) :]
                prefix, pending = pending[:split], pending[split:]
                break
    yield from encode(prefix + pending)[len(encode(prefix)) :]


def cut_windows(tokens: Iterable[int], seq_len: int) -> Iterator[Tensor]:
    """Yield consecutive windows of `seq_len` tokens. The remainder is dropped, as in published results."""
    tokens = iter(tokens)
    window = list(islice(tokens, seq_len))
    if len(window) < seq_len:
        raise ValueError(
            f"the text has {len(window)} tokens, fewer than one window of {seq_len}; "
            "give more text or a smaller --seq-len"
        )
    while len(window) == seq_len:
        yield torch.tensor(window)
        window = list(islice(tokens, seq_len))
