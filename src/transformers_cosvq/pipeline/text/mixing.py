"""Interleaving of a chat model's generated conversations with text sequences, at a fixed ratio."""

from typing import Any

import torch
from torch import Tensor

from .encoding import Encoder
from .generation import Rows, generate_rows
from .sequences import HELD_OUT_TOKENS, SampleShape, fit_shape
from .template import list_chat_formats

# Rows 1, 5, 9, ... are conversations, so that the first two rows include both kinds.
_CHAT_PERIOD = 4


def generate_sequences(
    model: Any, encoder: Encoder, shape: SampleShape, seed: int, device: torch.device
) -> tuple[Tensor, Tensor, int]:
    """Return generated calibration tokens, held-out tokens, and the number of calibration conversations."""
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} cannot generate calibration text; pass a dataset")
    formats = list_chat_formats(model, encoder, shape.length, device)
    held_out_shape = fit_shape(HELD_OUT_TOKENS, shape.length)
    held_out_count = max(2, held_out_shape.row_count) if formats else held_out_shape.row_count
    chat_count = _count_chat_rows(shape.row_count) if formats else 0
    held_out_chat_count = _count_chat_rows(held_out_count) if formats else 0
    text_count = shape.row_count - chat_count

    contexts: Rows = [[]] * (chat_count + held_out_chat_count)
    total_text_count = text_count + held_out_count - held_out_chat_count
    texts, chats = generate_rows(
        model, encoder, total_text_count, contexts, formats, shape.length, seed, device
    )
    return (
        _interleave_rows(texts[:text_count], chats[:chat_count], shape.length),
        _interleave_rows(texts[text_count:], chats[chat_count:], held_out_shape.length),
        chat_count,
    )


def add_chats(
    model: Any,
    encoder: Encoder,
    tokens: Tensor,
    held_out: Tensor,
    shape: SampleShape,
    seed: int,
    device: torch.device,
) -> tuple[Tensor, Tensor, int]:
    """Replace the last rows of `tokens` and `held_out` with generated conversations that quote them.

    Returns the same values as `generate_sequences`.
    """
    length = tokens.shape[1]
    formats = list_chat_formats(model, encoder, length, device)
    if not formats:
        return tokens, held_out, 0
    texts, contexts = _split_off_contexts(tokens.tolist(), shape.row_count)
    held_out_texts, held_out_contexts = _split_off_contexts(held_out.tolist(), max(2, len(held_out)))
    _, chats = generate_rows(model, encoder, 0, contexts + held_out_contexts, formats, length, seed, device)
    return (
        _interleave_rows(texts, chats[: len(contexts)], length),
        _interleave_rows(held_out_texts, chats[len(contexts) :], held_out.shape[1]),
        len(contexts),
    )


def _count_chat_rows(row_count: int) -> int:
    return len(range(1, row_count, _CHAT_PERIOD))


def _split_off_contexts(texts: Rows, row_count: int) -> tuple[Rows, Rows]:
    """Return the texts to keep, and one context per conversation: empty if there are too few texts."""
    row_count = min(row_count, len(texts) + len(range(0, len(texts), _CHAT_PERIOD - 1)))
    text_count = row_count - _count_chat_rows(row_count)
    return texts[:text_count], texts[text_count:] + [[]] * (row_count - len(texts))


def _interleave_rows(texts: Rows, chats: Rows, length: int) -> Tensor:
    rows = list(texts)
    for index, chat in enumerate(chats):
        rows.insert(_CHAT_PERIOD * index + 1, chat)
    return torch.tensor([row[:length] for row in rows])
