"""The default levels of the signed and chained codebooks, which `scripts/train_codebooks.py` generates."""

import json
from importlib.resources import files

import torch
from torch import Tensor

_LEVEL_FILES = {"signed": "levels.json", "chained": "chained_levels.json"}


def load_default_levels(dim: int, codebook: str = "signed") -> Tensor:
    """Return the stored int8 levels. They are fitted to Gaussians, which rotated weights approximate."""
    levels = json.loads(files(__package__).joinpath(_LEVEL_FILES[codebook]).read_text(encoding="utf-8"))
    return torch.tensor(levels[str(dim)], dtype=torch.int8)
