"""Temporarily replace the `forward` of modules, and stop a forward pass early."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


class StopForward(Exception):
    """Raised to skip the rest of a forward pass."""


@contextmanager
def replace_forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    # accelerate also sets `forward` on instances.
    previous_forwards = {module: vars(module).get("forward") for module in replacements}
    try:
        for module, forward in replacements.items():
            module.forward = forward
        yield
    finally:
        for module, previous_forward in previous_forwards.items():
            del module.forward
            if previous_forward is not None:
                module.forward = previous_forward
