"""Seeded sampling of passages, stratified by document, in bounded memory."""

import heapq
import itertools
import math
import random
from collections.abc import Iterable, Iterator

from .documents import Document, Source, count_characters, truncate_conversation


def sample_passages(source: Source, passage_length: int, buffer_length: int, seed: str) -> Iterator[Document]:
    """Yield passages in random order, one from every document before a second from any.

    Args:
        passage_length: The approximate number of characters in a passage.
        buffer_length: The number of characters to keep in memory. Reading past them scans `source` again.
    """
    yielded_count = 0
    while True:
        ranked = _rank_passages(source(), passage_length, random.Random(seed))
        passages, is_complete = _select_lowest_ranks(ranked, buffer_length)
        yield from passages[yielded_count:]
        if is_complete:
            return
        yielded_count, buffer_length = len(passages), 8 * buffer_length


def _rank_passages(
    documents: Iterable[Document], passage_length: int, rng: random.Random
) -> Iterator[tuple[float, Document]]:
    for document in documents:
        passages: list[Document] = (
            [*_split_text(document, passage_length)]
            if isinstance(document, str)
            else [truncate_conversation(document)]
        )
        rng.shuffle(passages)
        for index, passage in enumerate(passages):
            yield index + rng.random(), passage


def _split_text(text: str, passage_length: int) -> list[str]:
    """Split `text` into nearly equal parts of about `passage_length` or more, at a newline or space."""
    part_count = max(1, math.floor(len(text) / passage_length))
    boundaries = [0]
    for index in range(1, part_count):
        end = len(text) * index // part_count
        search_start = end - passage_length // 4
        newline, space = text.rfind("\n", search_start, end), text.rfind(" ", search_start, end)
        boundaries.append(newline + 1 if newline >= 0 else space if space >= 0 else end)
    parts = (text[start:end] for start, end in itertools.pairwise([*boundaries, len(text)]))
    return [part for part in parts if not part.isspace()]


def _select_lowest_ranks(
    ranked: Iterable[tuple[float, Document]], capacity: int
) -> tuple[list[Document], bool]:
    """Return the lowest-ranked passages that fill `capacity` characters, and whether none was dropped."""
    heap: list[tuple[float, int, int, Document]] = []
    cutoff = math.inf
    for index, (rank, passage) in enumerate(ranked):
        if rank < cutoff:
            length = count_characters(passage)
            heapq.heappush(heap, (-rank, index, length, passage))
            capacity -= length
            while capacity + heap[0][2] < 0:
                negated_rank, _, dropped_length, _ = heapq.heappop(heap)
                capacity += dropped_length
                cutoff = -negated_rank
    return [passage for *_, passage in sorted(heap, reverse=True)], cutoff == math.inf
