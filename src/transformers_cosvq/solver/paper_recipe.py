"""The paper's initialization: normalized rows and columns, a k-means codebook, no rotation."""

import torch
from torch import Tensor

from cosvq_kernels import Layout
from cosvq_kernels.layout import CODEWORDS
from cosvq_kernels.rotation import rotate

from .codebook import Codebook
from .problem import Problem, build_problem, divide_by_median, rotate_hessian
from .scales import round_to_fp16

TRAINING_VECTOR_COUNT = 128 * CODEWORDS
_KMEANS_ITERATIONS = 25


def compute_normalization_scales(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return row and column scales, rounded to FP16. Divided by both, each row of `weight` has RMS 1."""
    column_scale = round_to_fp16(divide_by_median(weight.norm(dim=0), floor=0))
    return round_to_fp16((weight / column_scale).square().mean(1).sqrt()), column_scale


def sample_vectors(weight: Tensor, d: int, count: int, generator: torch.Generator) -> Tensor:
    """Return up to `count` random positions of the normalized `weight`: [count, d]."""
    row_scale, column_scale = compute_normalization_scales(weight)
    normalized = weight / column_scale / row_scale[:, None]
    vectors = torch.nn.functional.pad(normalized, (0, -weight.shape[1] % d)).reshape(-1, d)
    return vectors[torch.randperm(len(vectors), generator=generator)[:count].to(weight.device)]


def learn_codebook(vectors: Tensor, generator: torch.Generator, size: int = CODEWORDS) -> Tensor:
    """Run Lloyd's k-means: vectors [n, d] -> FP16 codewords [4096, d]. Those past `size` repeat the first."""

    def sample_centroids() -> Tensor:
        return vectors[torch.randint(len(vectors), (size,), generator=generator).to(vectors.device)]

    centroids, cpu_vectors = sample_centroids(), vectors.cpu()
    entries = torch.nn.functional.pad(torch.arange(size, device=vectors.device), (0, CODEWORDS - size))
    identity, ones = torch.eye(vectors.shape[1], device=vectors.device), vectors.new_ones(len(vectors))
    for _ in range(_KMEANS_ITERATIONS):
        # Sum on the CPU, where `index_add_` is deterministic.
        k = entries[Codebook(centroids[entries]).find_nearest(vectors, identity, ones)].cpu()
        counts = torch.bincount(k, minlength=size)[:, None].to(vectors.device)
        sums = cpu_vectors.new_zeros(centroids.shape).index_add_(0, k, cpu_vectors).to(vectors.device)
        centroids = torch.where(counts > 0, sums / counts, sample_centroids())
    return centroids[entries].half()


def prepare_paper_problem(
    weight: Tensor, G: Tensor, column_scale: Tensor, layout: Layout, damping: float
) -> Problem:
    """Return the scaled, padded problem. The Hessian G is damped by `damping` times its mean diagonal."""
    G = G * column_scale * column_scale[:, None]
    G.diagonal().add_(damping * G.diagonal().mean() if G.any() else 1)
    padded_hessian = rotate_hessian(G, layout)
    return build_problem(rotate(weight / column_scale, layout), padded_hessian, layout.dim, act_order=False)
