"""Modules that run on quantized weights."""

from . import experts  # registers its forward pass, which unpickled models also require
from .linear import CosVQLinear
from .stack import CosVQStack

__all__ = ["CosVQLinear", "CosVQStack", "experts"]
