"""Candidate pools: the codewords that a joint update considers for each mutable position."""

import torch
from torch import Tensor

from cosvq_kernels.chained_search import INDEX_MASK, ChainedCodebook
from cosvq_kernels.layout import CODEWORDS, ceil_div
from cosvq_kernels.ops import MAX_TOP_K

from .codebook import AnyCodebook


def build_pools(
    codebook: AnyCodebook, h: Tensor, D: Tensor, probes: Tensor, current: Tensor, pool_size: int
) -> Tensor:
    """Return pools [positions, rows, pool_size] for the `current` indices [positions, rows].

    The other arguments are those of `Codebook.find_top_k`. In a chained codebook, a pool has only the
    alternatives that leave every other position's weights unchanged.
    """
    shortlist_size = min(ceil_div(pool_size, probes.shape[2]) + 1, pool_size, MAX_TOP_K)
    if not isinstance(codebook, ChainedCodebook):
        return merge_shortlists(codebook.find_top_k(h, D, probes, shortlist_size), current, pool_size)
    shortlists = codebook.find_local_top_k(h, D, probes, shortlist_size, current)
    history = current[..., None] & ~INDEX_MASK
    return history | merge_shortlists(shortlists & INDEX_MASK, current & INDEX_MASK, pool_size)


def merge_shortlists(shortlists: Tensor, current: Tensor, pool_size: int) -> Tensor:
    """Return pools: the `current` index, then the others by probe votes, best rank and index.

    shortlists [..., probes, shortlist_size], current [...] -> [..., pool_size], padded with `current`.
    """
    probe_count, shortlist_size = shortlists.shape[-2:]
    # Move the candidate axis first, so that the comparisons below run over long contiguous rows.
    candidates = shortlists.flatten(-2).movedim(-1, 0).int().contiguous()
    rank = torch.arange(len(candidates), device=candidates.device) % shortlist_size
    rank = rank.int().view(-1, *[1] * current.ndim)
    votes = (candidates[:, None] == candidates).sum(0, dtype=torch.int32)
    sort_keys = ((probe_count - votes) * shortlist_size + rank) * CODEWORDS + candidates

    sentinel = torch.iinfo(torch.int32).max
    pool = [current.int()]
    for _ in range(pool_size - 1):
        sort_keys = sort_keys.masked_fill(candidates == pool[-1], sentinel)
        best = sort_keys.amin(0)
        pool.append(torch.where(best == sentinel, pool[0], best % CODEWORDS))
    return torch.stack(pool, -1).long()
