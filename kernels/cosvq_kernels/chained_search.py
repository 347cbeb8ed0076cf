"""Beam search in a chained codebook: its search tables, the PyTorch reference, and dispatch to Numba.

The solver represents a position by its *context*: the int64 `index | previous << 12 | before_that << 24`.
A context decodes without its neighbours, so the solver can treat it as an index into a large codebook.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .chained_codebook import (
    HISTORY_LENGTH,
    build_selector_tables,
    compute_selectors,
    expand_chained_levels,
    look_up_values,
)
from .layout import CODEWORDS, INDEX_BITS

INDEX_MASK = CODEWORDS - 1
_HISTORY_MASK = (1 << HISTORY_LENGTH * INDEX_BITS) - 1
_WINDOW_POSITIONS = 16
# The Gaussian sample of `gaussian_fit`. Its chains are as long as those of a layer with 1,440 columns.
_FIT_SCALES, _FIT_ROWS, _FIT_COLUMNS, _FIT_BEAM_WIDTH = 12, 32, 360, 16


class Stage(NamedTuple):
    """One step of the search: the index bits that a range of coordinates adds to the later coordinates."""

    coordinates: slice
    symbols: Tensor  # every combination of those bits, ascending; at most 16


class ChainedCodebook:
    """The stored `levels` [d, 16] of any dtype, with the tables that the search reads."""

    def __init__(self, levels: Tensor) -> None:
        self.dim, self.values = len(levels), expand_chained_levels(levels)
        self.selector_tables = build_selector_tables(self.dim, levels.device)
        self.stages = _find_stages(self.selector_tables[0])

    def __getitem__(self, contexts: Tensor) -> Tensor:
        """Return the codewords [..., d] of `contexts` [...]."""
        return look_up_values(self.values, self.compute_selectors(contexts))

    def compute_selectors(self, contexts: Tensor) -> Tensor:
        indices = [contexts >> delay * INDEX_BITS & INDEX_MASK for delay in range(HISTORY_LENGTH + 1)]
        return compute_selectors(self.dim, indices)

    @cached_property
    def local_changes(self) -> Tensor:
        """The XOR masks [count] that change one stage of an index, and no other position. The first is 0."""
        symbols = torch.cat([stage.symbols for stage in self.stages]).unique()
        return symbols[~self.selector_tables[1:, symbols].bool().any(2).any(0)]

    def find_local_top_k(self, h: Tensor, D: Tensor, probes: Tensor, count: int, current: Tensor) -> Tensor:
        """Like `SearchableCodebook.find_top_k`, among the `local_changes` of `current` [positions, rows].

        Return at most `count` contexts per probe.
        """
        changes = self.local_changes
        c = look_up_values(
            self.values, self.compute_selectors(current)[:, :, None] ^ self.selector_tables[0, changes]
        )
        a = torch.linalg.vecdot(c, (c.flatten(1, 2) @ D).view_as(c))
        b = torch.linalg.vecdot(c, h[:, :, None])
        scores = a[:, :, None] * probes[..., None] - 2 * b[:, :, None]
        return (
            current[..., None, None] ^ changes[scores.topk(min(count, len(changes)), largest=False).indices]
        )

    def quantize_chains(self, x: Tensor, beam_width: int) -> Tensor:
        """Minimize the squared error of `x` [rows, positions, d] at scale 1, with each row as one chain.

        Return the contexts [rows, positions]. The chain starts at the last position.
        """
        costs = torch.full((len(x), beam_width), torch.inf, device=x.device)
        costs[:, 0] = 0
        previous, windows = torch.zeros_like(costs, dtype=torch.int64), []
        for window in reversed(x.split(_WINDOW_POSITIONS, 1)):
            residuals = window.flatten(1)[:, None].expand(-1, beam_width, -1)
            L, s = torch.eye(residuals.shape[2], device=x.device), torch.ones_like(window[..., 0])
            contexts, parents, costs = extend_chained_beams(residuals, costs, L, s, self, previous)
            windows.append((contexts, parents))
            previous = contexts[..., 0]
        return backtrack_best_path(windows)

    @cached_property
    def gaussian_fit(self) -> tuple[Tensor, Tensor]:
        """The optimal scale for unit Gaussians, and the distortion (mean squared error) at that scale."""
        # Shuffled quantiles, because the tails of a small random sample would shift the scale.
        ranks = torch.randperm(
            _FIT_ROWS * _FIT_COLUMNS, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        x = torch.special.ndtri((ranks + 0.5) / len(ranks)).view(_FIT_ROWS, -1, self.dim).to(self.values)
        scales = torch.linspace(0.85, 1.5, _FIT_SCALES, device=x.device) / self.values.square().mean().sqrt()
        inputs = (x / scales[:, None, None, None]).flatten(0, 1)
        errors = self[self.quantize_chains(inputs, _FIT_BEAM_WIDTH)] - inputs
        distortions = errors.square().view(_FIT_SCALES, -1).mean(1) * scales.square()
        # The sampling noise exceeds the differences near the minimum, so take the minimum of a fitted curve.
        grid, fitted = np.polynomial.Polynomial.fit(scales.tolist(), distortions.log().tolist(), 3).linspace()
        return scales.new_tensor(grid[fitted.argmin()]), scales.new_tensor(fitted.min()).exp()


def _find_stages(selector_table: Tensor) -> list[Stage]:
    """Return the stages in search order, last coordinate first, for the current index's table [4096, d]."""
    stages: list[Stage] = []
    indices, decided_bits = torch.arange(CODEWORDS, device=selector_table.device), 0
    for j in reversed(range(selector_table.shape[1])):
        new_bits = sum(1 << bit for bit in range(INDEX_BITS) if selector_table[1 << bit, j]) & ~decided_bits
        decided_bits |= new_bits
        if new_bits:
            stages.append(Stage(slice(j, j + 1), indices[indices & ~new_bits == 0]))
        else:
            stages[-1] = stages[-1]._replace(coordinates=slice(j, stages[-1].coordinates.stop))
    return stages


def extend_chained_beams(
    residuals: Tensor, costs: Tensor, L: Tensor, s: Tensor, codebook: ChainedCodebook, previous: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `beam_search.extend_beams`, for m consecutive positions of one chain. It returns contexts.

    The window's last position is the earliest in the chain. `previous` [rows, width] is each hypothesis's
    context of the position before that, or 0 at the start of the chain.
    """
    if not residuals.is_cpu:
        return extend_chained_beams_reference(residuals, costs, L, s, codebook, previous)
    from .cpu import chained_beam  # Numba is slow to import, and GPU runs do not need it

    return chained_beam.extend_beams(residuals, costs, L, s, codebook, previous)


def extend_chained_beams_reference(
    residuals: Tensor, costs: Tensor, L: Tensor, s: Tensor, codebook: ChainedCodebook, previous: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Implement `extend_chained_beams` in PyTorch."""
    d, (row_count, width) = codebook.dim, costs.shape
    rows = torch.arange(row_count, device=s.device)[:, None]
    path = torch.arange(width, device=s.device).expand(row_count, -1)[..., None]
    contexts = previous
    for i in reversed(range(s.shape[1])):
        contexts = (contexts & _HISTORY_MASK) << INDEX_BITS
        for coordinates, symbols in codebook.stages:
            current = slice(i * d + coordinates.start, i * d + coordinates.stop)
            remaining = slice(current.start)
            # Selectors are linear in the context, and the stage's bits of `contexts` are still zero.
            selectors = codebook.compute_selectors(contexts)[:, :, None, coordinates]
            selectors = selectors ^ codebook.selector_tables[0, symbols, coordinates]
            candidates = look_up_values(codebook.values[coordinates], selectors) * s[:, i, None, None, None]
            errors = residuals[:, :, None, current] - candidates @ L[current, current]
            costs, best = (costs[..., None] + errors.square().sum(-1)).flatten(1).topk(width, largest=False)
            parents = best // len(symbols)
            contexts, path = contexts[rows, parents] | symbols[best % len(symbols)], path[rows, parents]
            selected = candidates.flatten(1, 2)[rows, best]
            residuals = residuals[rows, parents, remaining] - selected @ L[current, remaining]
        path = torch.cat([contexts[..., None], path], -1)
    return path[..., :-1], path[..., -1], costs


def backtrack_best_path(windows: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return the indices [rows, positions] of the best final hypothesis.

    `windows` holds the indices and parents that every call of a beam search returned, in call order.
    """
    rows = torch.arange(len(windows[0][0]), device=windows[0][0].device)
    path, hypothesis = [], torch.zeros_like(rows)
    for k, parents in reversed(windows):
        path.append(k[rows, hypothesis])
        hypothesis = parents[rows, hypothesis]
    return torch.cat(path, 1)
