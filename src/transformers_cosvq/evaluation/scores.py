"""Perplexity, and KL divergence and top-1 agreement with a reference, over windows of tokens."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from transformers import PreTrainedModel

from ..distillation.divergence import compute_kl_divergence
from .predictions import get_chunk_size, iterate_log_probs

# Log-perplexities are clipped to this magnitude, so that `math.exp` does not overflow.
_MAX_LOG = 700.0


def score_windows(
    model: PreTrainedModel, windows: Iterable[Tensor], reference: PreTrainedModel | None = None
) -> dict[str, Any]:
    """Score every token but the first of each window. `windows` are int64 [t], all of the same length.

    Tokens of a window are correlated, so the 95% intervals treat each window as one observation.
    """
    window_means: dict[str, list[float]] = defaultdict(list)
    token_divergences = array("d")
    token_count = 0
    for window_number, window in enumerate(windows, 1):
        metrics = _compute_token_metrics(model, reference, window)
        for name, values in metrics.items():
            if not values.isfinite().all():
                raise ValueError(
                    f"{name} is not finite in window {window_number}; if it overflowed, use float32"
                )
            window_means[name].append(values.mean().item())
        if reference is not None:
            token_divergences.extend(metrics["kl"].tolist())
        token_count += len(window) - 1
    if not token_count:
        raise ValueError("there are no tokens to score")

    scores: dict[str, Any] = {}
    for name, means in window_means.items():
        if "perplexity" in name:
            interval = _compute_interval(means, -_MAX_LOG, _MAX_LOG)
            scores[name] = math.exp(min(fmean(means), _MAX_LOG))
            scores[f"{name}_interval"] = interval and tuple(map(math.exp, interval))
        else:
            scores[name] = fmean(means)
            scores[f"{name}_interval"] = _compute_interval(means, 0.0, 1.0 if name == "top1" else math.inf)
    if reference is not None:
        scores["kl_p99"] = float(np.quantile(token_divergences, 0.99, method="inverted_cdf"))
    return scores | {"tokens": token_count, "windows": len(window_means["perplexity"])}


def _compute_interval(values: list[float], low: float, high: float) -> tuple[float, float] | None:
    """Return the 95% Student's t interval of the mean, clipped to [low, high], or `None` for one value."""
    if len(values) < 2:
        return None
    margin = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return max(low, fmean(values) - margin), min(high, fmean(values) + margin)


@torch.no_grad()
def _compute_token_metrics(
    model: PreTrainedModel, reference: PreTrainedModel | None, window: Tensor
) -> dict[str, Tensor]:
    """Return each metric per predicted token, as float64 [t - 1]. Perplexities are logarithms."""
    inputs, chunk_size = window[:-1], get_chunk_size(model)
    reference_chunks = None if reference is None else iterate_log_probs(reference, inputs, chunk_size)
    metrics = defaultdict(list)
    for targets, log_probs in zip(
        window[1:].split(chunk_size), iterate_log_probs(model, inputs, chunk_size), strict=True
    ):
        targets = targets[:, None].to(log_probs.device)
        loss = -log_probs.gather(-1, targets)[:, 0]
        metrics["perplexity"].append(loss)
        if reference_chunks is not None:
            reference_log_probs = next(reference_chunks).to(log_probs.device)
            reference_loss = -reference_log_probs.gather(-1, targets)[:, 0]
            metrics["reference_perplexity"].append(reference_loss)
            metrics["perplexity_ratio"].append(loss - reference_loss)
            metrics["kl"].append(compute_kl_divergence(reference_log_probs, log_probs).clamp(min=0))
            metrics["top1"].append(log_probs.argmax(-1) == reference_log_probs.argmax(-1))
    return {name: torch.cat(chunks).cpu().double() for name, chunks in metrics.items()}
