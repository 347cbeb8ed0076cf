"""Resolve `effort` and the config into token counts and solver settings."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from ..config import CosVQConfig
from ..options import CPU_EFFORTS, GPU_EFFORTS, PAPER_SAMPLES, PAPER_SOLVER, Effort, SolverOptions
from ..solver.settings import SolverSettings

logger = logging.getLogger(__name__)

MIN_BATCH_COUNT = 4
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 4096
_MAX_PADDING_POSITIONS = 2  # some position tables start with rows for padding


@dataclass(frozen=True)
class ResolvedEffort:
    num_samples: int
    seq_len: int
    solver_tokens: int | None  # `None` means all calibration tokens
    sensitivity_tokens: int
    solver_settings: SolverSettings
    table_settings: SolverSettings  # the head and the embeddings always use the signed codebook


def resolve_effort(model: PreTrainedModel, config: CosVQConfig, device: torch.device) -> ResolvedEffort:
    effort = (CPU_EFFORTS if device.type == "cpu" else GPU_EFFORTS)[config.effort]
    max_length = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    max_length = max(max_length or 0, 0)  # some configs have -1 for no limit
    if max_length and config.seq_len and config.seq_len > max_length:
        raise ValueError(f"seq_len is {config.seq_len}, but the model's context is {max_length} tokens")
    if config.solver.tuning_passes and not model.can_generate():
        raise ValueError(
            f"solver.tuning_passes needs a model that predicts tokens, not {type(model).__name__}"
        )
    seq_len = config.seq_len or min(effort.seq_len, max_length or effort.seq_len)
    num_samples = effort.num_samples
    # The solver moves error to directions that calibration lacks, such as those of unseen learned positions.
    if seq_len < max_length and _has_learned_positions(model, max_length):
        if config.seq_len is None:
            num_samples, seq_len = max(num_samples * seq_len // max_length, MIN_BATCH_COUNT), max_length
        else:
            logger.warning(
                "%s has an embedding for each position, so its error is much higher beyond seq_len=%d. "
                "Without a seq_len, all %d are calibrated.",
                *(type(model).__name__, seq_len, max_length),
            )
    settings = _resolve_solver_settings(model, config, config.solver, effort)
    table_settings = _resolve_solver_settings(
        model, config, replace(config.solver, codebook="signed"), effort
    )
    solver_tokens = effort.solver_tokens if settings.tuning_passes else None
    if config.recipe == "paper":
        num_samples, solver_tokens = PAPER_SAMPLES, None
    return ResolvedEffort(
        config.num_samples or num_samples,
        seq_len,
        solver_tokens,
        effort.sensitivity_tokens,
        settings,
        table_settings,
    )


def _has_learned_positions(model: PreTrainedModel, max_length: int) -> bool:
    token_embeddings = model.get_input_embeddings()
    return any(
        0 <= module.num_embeddings - max_length <= _MAX_PADDING_POSITIONS
        for module in model.modules()
        if isinstance(module, nn.Embedding) and module is not token_embeddings
    )


def _resolve_solver_settings(
    model: PreTrainedModel, config: CosVQConfig, options: SolverOptions, effort: Effort
) -> SolverSettings:
    defaults = {
        "beam_width": effort.chained_beam_width if options.codebook == "chained" else effort.beam_width,
        "sweeps": effort.sweeps,
        "mutable_positions": 16,
        "probes": 3 if config.group_size else 1,  # the scale of a whole row changes little
        "slack": 0.0,
        "output_aware": True,
        "mix_rates": True,
        "tuning_passes": effort.tuning_passes if model.can_generate() else 0,
    }
    return SolverSettings.from_options(options, PAPER_SOLVER if config.recipe == "paper" else defaults)


def get_batch_tokens(device: torch.device) -> int:
    """Return the token limit for a batch of several sequences, which is also one distillation step."""
    return _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
