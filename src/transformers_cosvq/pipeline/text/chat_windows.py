"""Window selection in long conversations, so that a shared system prompt does not fill every sequence."""

import random

import torch
from torch import Tensor


class ChatWindowSampler:
    """Chooses the offset at which a sequence of `length` tokens starts in each conversation.

    Attributes:
        first_by_prefix: The first conversation seen with each prefix of `length // 2` tokens.
    """

    def __init__(self, prefix_ids: list[int], length: int, seed: int) -> None:
        self.prefix_ids, self.length, self.rng = prefix_ids, length, random.Random(seed)
        self.first_by_prefix: dict[tuple[int, ...], list[int]] = {}

    def __call__(self, tokens: list[int]) -> list[int]:
        """Rotate `tokens` to start at a random window. The remainder is used only if text runs out.

        A prefix shared with an earlier conversation fills at most half the window, if enough tokens follow.
        """
        half_length, max_offset = self.length // 2, len(tokens) + len(self.prefix_ids) - self.length
        first_occurrence = self.first_by_prefix.setdefault(tuple(tokens[:half_length]), tokens)
        if len(tokens) <= self.length:
            return tokens
        mismatches = (
            index for index, (a, b) in enumerate(zip(first_occurrence, tokens, strict=False)) if a != b
        )
        shared_length = next(mismatches, 0)
        offset = self.rng.randint(min(max(0, shared_length - half_length), max_offset), max_offset)
        return self.prefix_ids + tokens[offset:] + tokens[shared_length:offset] if offset else tokens


def deduplicate_rows(tokens: Tensor, held_out: Tensor) -> tuple[Tensor, Tensor]:
    """Drop repeated rows, and rows of `tokens` that start with a held-out row."""
    held_out_rows = dict.fromkeys(map(tuple, held_out.tolist()))
    unique_rows = dict.fromkeys(map(tuple, tokens.tolist()))
    rows = [row for row in unique_rows if row[: held_out.shape[1]] not in held_out_rows]
    if not rows:
        raise ValueError(
            "every calibration sequence duplicates a held-out one; dataset needs more varied conversations"
        )
    return torch.tensor(rows), torch.tensor(list(held_out_rows))
