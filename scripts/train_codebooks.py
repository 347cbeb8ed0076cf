"""Train the signed or the chained codebooks on unit Gaussians and write the levels that the package ships.

    python scripts/train_codebooks.py src/transformers_cosvq/format/levels.json
    python scripts/train_codebooks.py src/transformers_cosvq/format/chained_levels.json --codebook chained

This is Lloyd's algorithm, with a least-squares fit of the levels as the centroid step. The best of several
restarts is rounded to integer levels a few at a time, so that the unrounded levels can compensate.
A chained codebook has one start, and the best of several Gaussian scales is kept.
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor

from cosvq_kernels.chained_codebook import are_chained_levels_valid
from cosvq_kernels.chained_search import ChainedCodebook
from cosvq_kernels.codebook import (
    LEVELS_PER_UNIT,
    MAX_MAGNITUDE,
    MAX_MAGNITUDE_SUM,
    SIGNED_STRUCTURE,
    C,
    are_levels_valid,
    expand_levels,
    get_sign_table,
)
from cosvq_kernels.layout import CODEWORDS
from transformers_cosvq.solver.codebook import Codebook


class CodebookTrainer:
    """The trained `parameters` are [d, 48]: each coordinate's three 16-entry tables, concatenated."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        index = torch.arange(CODEWORDS)
        nibbles = torch.stack([index & 15, index >> 4 & 15, index >> 8])
        self.sign = get_sign_table(dim, index.device).T[nibbles[C]].double()
        # Nibble c's levels must ignore the sign bits, so they read only the remaining bit.
        self.table_index = torch.arange(16).repeat(3, 1)
        self.table_index[C] = (self.table_index[C] ^ self.table_index[C] >> 1) & 1
        one_hot = torch.nn.functional.one_hot(self.table_index.gather(1, nibbles), 16).double()
        used = torch.tensor(
            [[n in coordinate.nibbles for n in range(3)] for coordinate in SIGNED_STRUCTURE[dim]]
        )
        self.design_matrix = (one_hot * used[..., None, None]).transpose(1, 2).flatten(2)  # [d, 4096, 48]
        self.used = self.design_matrix.sum(1) > 0

    def get_levels(self, parameters: Tensor) -> Tensor:
        return (
            parameters.view(-1, 3, 16)
            .transpose(0, 1)
            .gather(2, self.table_index[:, None].expand(3, self.dim, 16))
        )

    def compute_step(
        self, parameters: Tensor, std: float, sample_count: int, trainable: Tensor
    ) -> tuple[float, Tensor]:
        """Return the mean squared error on N(0, std²), relative to the variance, and the Lloyd update."""
        codebook = Codebook(expand_levels(self.get_levels(parameters)))
        x = torch.randn(sample_count, self.dim) * std
        k = codebook.find_nearest(x, torch.eye(self.dim), torch.ones(sample_count))
        error = (x - codebook.codewords[k]).double()
        residual_sums = torch.zeros(CODEWORDS, self.dim).double().index_add_(0, k, error) * self.sign
        design_matrix = self.design_matrix * trainable[:, None]
        normal_matrix = design_matrix.mT * torch.bincount(
            k, minlength=CODEWORDS
        ) @ design_matrix + 1e-2 * torch.eye(48)
        update = (
            torch.linalg.solve(normal_matrix, design_matrix.mT @ residual_sums.T[..., None])[..., 0]
            * LEVELS_PER_UNIT
        )
        return error.square().mean().item() / std**2, update

    def train_levels(self, step_count: int) -> tuple[float, Tensor]:
        term_counts = self.used.view(-1, 3, 16).any(2).sum(1, keepdim=True)
        parameters = (
            (torch.randn(self.dim, 48) * 0.5 / term_counts.sqrt() + 0.8 / term_counts)
            * LEVELS_PER_UNIT
            * self.used
        )
        parameters = parameters.double()
        # Small noisy batches and over-relaxation first, to escape poor local minima.
        for step in range(step_count):
            sample_count = int(1024 * 32 ** (step / step_count))
            parameters += (1.8 if step < 0.9 * step_count else 0.8) * self.compute_step(
                parameters, 1.0, sample_count, self.used
            )[1]
        return self.compute_step(parameters, 1.0, 1 << 19, self.used)[0], parameters

    def round_levels(self, parameters: Tensor, headroom: float) -> tuple[float, Tensor]:
        magnitudes = expand_levels(self.get_levels(parameters)).abs() * LEVELS_PER_UNIT
        std = headroom * min(MAX_MAGNITUDE / magnitudes.max(), MAX_MAGNITUDE_SUM / magnitudes.sum(1).max())
        std, trainable = float(std), self.used.clone()
        parameters = parameters * std
        while trainable.any():
            for _ in range(3):
                parameters += self.compute_step(parameters, std, 1 << 17, trainable)[1]
            distance = (parameters - parameters.round()).abs().masked_fill(~trainable, 1)
            is_rounded = distance <= distance[trainable].quantile(0.2)
            parameters, trainable = (
                torch.where(is_rounded, parameters.round(), parameters),
                trainable & ~is_rounded,
            )
        return self.compute_step(parameters, std, 1 << 21, trainable)[0], self.get_levels(parameters).to(
            torch.int8
        )


# For each coordinate of a chained codebook, one hex digit per bit of an initial level's rank, highest first:
# the bit is the parity of `selector & digit`. These were searched together with the taps.
RANK_MASKS = {
    8: (0xDB18, 0xEFD5, 0xF532, 0xC57D, 0x385A, 0xD963, 0xC296, 0xF5C4),
    6: (0xD684, 0x936B, 0x5ED4, 0xD2B8, 0x13EA, 0xE738),
    5: (0x4139, 0xD745, 0x9ACD, 0xE578, 0xF73D),
    4: (0x8412, 0x8421, 0x2148, 0x2184),
    3: (0x8174, 0x8524, 0x8423),
}
CHAIN_COLUMNS, BEAM_WIDTH = 360, 16  # the chains of a layer with 1,440 columns


def compute_chained_step(levels: Tensor, std: float, row_count: int) -> tuple[float, Tensor]:
    """Return the mean squared error on N(0, std²), relative to the variance, and the Lloyd update."""
    codebook, dim = ChainedCodebook(levels), len(levels)
    x = torch.randn(row_count, CHAIN_COLUMNS // dim, dim)
    x *= std / x.square().mean().sqrt()
    contexts = codebook.quantize_chains(x, BEAM_WIDTH).flatten()
    error, selectors = x.view(-1, dim) - codebook[contexts], codebook.compute_selectors(contexts).long()
    entries = (selectors % 16 + 16 * torch.arange(dim)).flatten()
    sums = entries.bincount((error * (1 - 2 * (selectors >> 4))).flatten(), minlength=levels.numel())
    update = sums / entries.bincount(minlength=levels.numel()).clamp(min=1) * LEVELS_PER_UNIT
    return error.square().mean().item() / std**2, update.view_as(levels)


def round_chained_levels(levels: Tensor, headroom: float) -> tuple[float, Tensor]:
    """Scale `levels`, which fit unit Gaussians, to `headroom` times the format's limit, and round them."""
    limit = int(MAX_MAGNITUDE_SUM / len(levels) - 0.5)
    std = headroom * (limit + 0.5) / float((levels + 0.5).abs().amax(1).mean())
    levels, trainable = (levels + 0.5) * std - 0.5, torch.ones_like(levels, dtype=torch.bool)
    while trainable.any():
        levels = (levels + 1.3 * compute_chained_step(levels, std, 128)[1] * trainable).clamp(
            -limit - 1, limit
        )
        distance = (levels - levels.round()).abs().masked_fill(~trainable, 1)
        is_rounded = distance <= distance[trainable].quantile(0.4)
        levels, trainable = torch.where(is_rounded, levels.round(), levels), trainable & ~is_rounded
    return compute_chained_step(levels, std, 1024)[0], levels.to(torch.int8)


def train_chained_codebook(dim: int, step_count: int) -> tuple[float, float, Tensor]:
    """Return the mean squared error after and before rounding, and the levels."""
    ranks = [
        [
            sum((selector & masks >> 4 * bit).bit_count() % 2 << bit for bit in range(4))
            for selector in range(16)
        ]
        for masks in RANK_MASKS[dim]
    ]
    # At 4 bits the sign doubles the 16 levels, so they are asymmetric: every other one of 32 quantiles.
    quantiles = torch.special.ndtri((torch.tensor(ranks) + (0.25 if dim == 3 else 0.5)) / 16)
    levels = quantiles * (0.8 + 1.6 / dim) * LEVELS_PER_UNIT - 0.5
    for step in range(step_count):
        relaxation, row_count = (1.6, 64) if step < 0.95 * step_count else (1, 256)
        levels += relaxation * compute_chained_step(levels, 1.0, row_count)[1]
    rounded = (round_chained_levels(levels, headroom) for headroom in (0.93, 0.95, 0.97, 0.99, 1.01))
    error, stored = min((r for r in rounded if are_chained_levels_valid(r[1])), key=lambda result: result[0])
    return error, compute_chained_step(levels, 1.0, 1024)[0], stored


def train_signed_codebook(dim: int, step_count: int, start_count: int) -> tuple[float, float, Tensor]:
    """Return the mean squared error after and before rounding, and the levels."""
    trainer = CodebookTrainer(dim)
    results = [trainer.train_levels(step_count) for _ in range(start_count)]
    unrounded_error, parameters = min(results, key=lambda result: result[0])
    rounded = (trainer.round_levels(parameters, headroom) for headroom in (0.99, 0.97, 0.95, 0.92, 0.88, 0.8))
    error, levels = next(result for result in rounded if are_levels_valid(result[1]))
    return error, unrounded_error, levels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--codebook", choices=["signed", "chained"], default="signed")
    parser.add_argument("--starts", type=int, default=6)
    parser.add_argument("--steps", type=int, help="default: 400 if signed, 100 if chained")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    lines = []
    for dim in SIGNED_STRUCTURE:
        if arguments.codebook == "chained":
            error, unrounded_error, levels = train_chained_codebook(dim, arguments.steps or 100)
        else:
            error, unrounded_error, levels = train_signed_codebook(
                dim, arguments.steps or 400, arguments.starts
            )
        print(
            f"d = {dim}: mean squared error {error:.5f} ({unrounded_error:.5f} before rounding)", flush=True
        )
        lines.append(f'"{dim}": {json.dumps(levels.tolist(), separators=(",", ":"))}')
    arguments.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
