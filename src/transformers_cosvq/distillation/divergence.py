"""The KL divergence between two models' next-token distributions."""

import torch
from torch import Tensor


def compute_kl_divergence(reference_log_probs: Tensor, log_probs: Tensor) -> Tensor:
    """Return KL(reference ‖ model) in nats for each token: [..., vocabulary] -> [...]."""
    probs = reference_log_probs.exp()
    # A term of zero probability is zero, even where the difference is NaN.
    return torch.where(probs == 0, 0, probs * (reference_log_probs - log_probs)).sum(-1)
