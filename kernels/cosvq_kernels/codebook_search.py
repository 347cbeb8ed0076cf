"""Nearest-codeword search in a quadratic metric, and the tables that it precomputes for a codebook."""

from functools import cached_property

import torch
from torch import Tensor

from .codebook import MIRROR
from .ops import shortlist

# By codewords and device, so that bit allocation and the solver fit a codebook only once.
_gaussian_fits: dict[tuple[bytes, torch.device], tuple[Tensor, Tensor]] = {}


class SearchableCodebook:
    """Float32 `codewords` [4096, d], with the tables that the search kernels read.

    The codebook is `mirrored` if codeword `k ^ MIRROR` is the negative of codeword k. Only its first
    K = 2048 codewords are then searched; otherwise K = 4096.
    """

    def __init__(self, codewords: Tensor) -> None:
        self.codewords, self.dim = codewords, codewords.shape[1]
        indices = torch.arange(len(codewords), device=codewords.device)
        half = indices[: len(indices) // 2]
        self.mirrored = torch.equal(codewords[half ^ MIRROR], -codewords[half])
        self._searched = codewords[half] if self.mirrored else codewords
        self._index_map = torch.cat([half, half ^ MIRROR]) if self.mirrored else indices
        self._outer_products = (
            (self._searched[:, :, None] * self._searched[:, None]).flatten(1).T.contiguous()
        )

    def __getitem__(self, k: Tensor) -> Tensor:
        return torch.nn.functional.embedding(k, self.codewords)

    @cached_property
    def nibble_terms(self) -> Tensor | None:
        """Twice the terms that nibbles a and b add to a signed codeword, [2, c, d, 16], for the Numba kernel.

        `None` if the codebook is not on the CPU or is not such a sum.
        """
        if not self.mirrored or not self.codewords.is_cpu:
            return None
        by_nibble = self._searched.view(8, 16, 16, self.dim)
        a_terms, b_terms = by_nibble[:, 0], by_nibble[:, :, 0] - by_nibble[:, :1, 0]
        is_additive = torch.equal(a_terms[:, None] + b_terms[:, :, None], by_nibble)
        return 2 * torch.stack([a_terms, b_terms]).mT.contiguous() if is_additive else None

    @cached_property
    def gaussian_fit(self) -> tuple[Tensor, Tensor]:
        """The optimal scale for unit Gaussians, and the distortion (mean squared error) at that scale."""
        key = self.codewords.cpu().numpy().tobytes(), self.codewords.device
        if key not in _gaussian_fits:
            _gaussian_fits[key] = self._fit_gaussian()
        return _gaussian_fits[key]

    def _fit_gaussian(self) -> tuple[Tensor, Tensor]:
        x = torch.randn(4096, self.dim, generator=torch.Generator().manual_seed(0), device="cpu")
        x = (x / x.square().mean().sqrt()).to(self.codewords)
        scales = torch.linspace(0.8, 1.8, 21, device=x.device) / self.codewords.square().mean().sqrt()
        identity = torch.eye(self.dim, device=x.device)
        k = self.find_top_k(x[None], identity[None], scales.expand(1, len(x), -1), 1)[0, ..., 0]
        distortion, best = (self[k] * scales[:, None] - x[:, None]).square().mean((0, 2)).min(0)
        return scales[best], distortion

    def compute_squared_norms(self, D: Tensor) -> Tensor:
        """Return `cᵀD c` for every searched codeword c: D [positions, d, d] -> [positions, K]."""
        return D.flatten(1) @ self._outer_products

    def find_top_k(self, h: Tensor, D: Tensor, probes: Tensor, count: int) -> Tensor:
        """Return the `count` indices with the lowest `s² cᵀD c − 2 s cᵀh` for each probe scale s, best first.

        That is the order of `‖s c − D⁻¹h‖²` in the metric D.
        h [positions, rows, d], D [positions, d, d], probes [positions, rows, S]
        -> [positions, rows, S, count]
        """
        norms = self.compute_squared_norms(D)
        return self._index_map[shortlist(h, norms, self._searched, probes, count, self.mirrored)]
