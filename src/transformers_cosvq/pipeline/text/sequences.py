"""Balanced sampling from sources, and packing into calibration and held-out sequences."""

import heapq
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .chat_windows import ChatWindowSampler, deduplicate_rows
from .documents import CHARACTERS_PER_TOKEN, Document, Source
from .encoding import Encoder
from .passages import sample_passages
from .template import get_assistant_header

HELD_OUT_TOKENS = 2048
# At most one token in this many is held out.
_HELD_OUT_DIVISOR = 8
_MIN_PASSAGE_TOKENS = 64
_MIN_DATASET_TOKENS = 2 * _HELD_OUT_DIVISOR


class SampleShape(NamedTuple):
    row_count: int
    length: int

    @property
    def token_count(self) -> int:
        return self.row_count * self.length


def fit_shape(token_count: int, seq_len: int) -> SampleShape:
    """Return as many rows of `seq_len` as `token_count` fills, or one shorter row."""
    length = min(seq_len, token_count)
    return SampleShape(token_count // length, length)


def count_required_tokens(shape: SampleShape) -> int:
    """Return the dataset size that fills both `shape` and the held-out sequences."""
    return max(shape.token_count + HELD_OUT_TOKENS, _HELD_OUT_DIVISOR * HELD_OUT_TOKENS)


class TokenQueue:
    """The tokenized passages of one source, followed by the remainders that overflowed a sequence."""

    def __init__(self, passages: Iterator[list[int]], encoder: Encoder) -> None:
        self.passages, self.prefix_ids = passages, encoder.prefix_ids
        self.prefetched: deque[list[int]] = deque()
        self.remainders: deque[list[int]] = deque()

    def prefetch(self) -> int:
        """Tokenize one more passage and return its length, or 0 if the source is exhausted."""
        if tokens := next(self.passages, []):
            self.prefetched.append(tokens)
        return len(tokens)

    def pop(self) -> list[int]:
        if self.prefetched or self.prefetch():
            return self.prefetched.popleft()
        tokens = self.remainders.popleft() if self.remainders else []
        has_prefix = tokens[: len(self.prefix_ids)] == self.prefix_ids
        return self.prefix_ids + tokens if tokens and not has_prefix else tokens


def sample_sequences(
    sources: Sequence[Source], encoder: Encoder, shape: SampleShape, seed: int
) -> tuple[Tensor, Tensor, bool]:
    """Return calibration tokens of at most `shape`, held-out tokens, and whether they contain conversations.

    No passage is used twice, even if the sources repeat it.
    """
    required_count = count_required_tokens(shape)
    passage_length = CHARACTERS_PER_TOKEN * max(shape.length, _MIN_PASSAGE_TOKENS)
    buffer_length = 4 * (passage_length + CHARACTERS_PER_TOKEN * required_count // len(sources))
    seen: set[str] = set()
    window_sampler = ChatWindowSampler(encoder.prefix_ids, shape.length, seed)
    queues = []
    for index, source in enumerate(sources):
        passages = sample_passages(source, passage_length, buffer_length, f"{seed}/{index}")
        queues.append(TokenQueue(_tokenize_passages(passages, encoder, seen, window_sampler), encoder))
    random.Random(seed).shuffle(queues)

    token_count = _prefetch_tokens(queues, required_count)
    if token_count < _MIN_DATASET_TOKENS:
        raise ValueError(
            f"dataset has only {token_count} tokens; the minimum is {_MIN_DATASET_TOKENS}, "
            f"and num_samples × seq_len is {shape.token_count}"
        )
    held_out_shape = fit_shape(min(HELD_OUT_TOKENS, token_count // _HELD_OUT_DIVISOR), shape.length)
    calibration_shape = fit_shape(
        min(shape.token_count, token_count - held_out_shape.token_count), shape.length
    )
    tokens, held_out = _pack_sequences(queues, encoder, calibration_shape, held_out_shape)
    if window_sampler.first_by_prefix:
        return *deduplicate_rows(tokens, held_out), True
    return tokens, held_out, _contains_rendered_chats(tokens, encoder)


def _contains_rendered_chats(tokens: Tensor, encoder: Encoder) -> bool:
    """Detect text to which the user has already applied the chat template, as other quantizers require."""
    header = get_assistant_header(encoder)
    return bool(header.strip()) and any(header in encoder.tokenizer.decode(row) for row in tokens.tolist())


def _tokenize_passages(
    passages: Iterator[Document], encoder: Encoder, seen: set[str], window_sampler: ChatWindowSampler
) -> Iterator[list[int]]:
    for passage in passages:
        if (text := str(passage)) not in seen and (tokens := encoder(passage)):
            seen.add(text)
            yield tokens if isinstance(passage, str) else window_sampler(tokens)


def _prefetch_tokens(queues: list[TokenQueue], required_count: int) -> int:
    """Prefetch round-robin until `queues` hold `required_count` tokens, and return their token count."""
    token_count, active_queues = 0, deque(queues)
    while active_queues and token_count < required_count:
        queue = active_queues.popleft()
        if passage_length := queue.prefetch():
            token_count += passage_length
            active_queues.append(queue)
    return token_count


def _pack_sequences(
    queues: list[TokenQueue], encoder: Encoder, shape: SampleShape, held_out_shape: SampleShape
) -> tuple[Tensor, Tensor]:
    """Fill each row with passages, always from the queue that has contributed the fewest tokens."""
    heap = [(0, index) for index in range(len(queues))]
    rows = []
    for length in [shape.length] * shape.row_count + [held_out_shape.length] * held_out_shape.row_count:
        row: list[int] = []
        while len(row) < length:
            used_count, index = heapq.heappop(heap)
            if tokens := queues[index].pop():
                row += encoder.get_separator(row, tokens)
                capacity = length - len(row)
                row += tokens[:capacity]
                if remainder := tokens[capacity:]:
                    queues[index].remainders.append(remainder)
                heapq.heappush(heap, (used_count + min(capacity, len(tokens)), index))
        rows.append(row)
    return torch.tensor(rows[: shape.row_count]), torch.tensor(rows[shape.row_count :])
