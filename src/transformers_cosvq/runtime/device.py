"""Resolve a device name given by the user."""

import torch

from .terminal import get_first_line


def resolve_device(name: str, dtype: torch.dtype = torch.float32) -> torch.device:
    """Return the device `name`, after checking that it can hold a tensor of `dtype`.

    `"auto"` is CUDA if available, else the CPU: other accelerators run only the slow reference kernel.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # The copy to the CPU rejects the meta device.
        return torch.zeros(1, dtype=dtype, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"cannot work on device {name!r}: {get_first_line(error)}") from None
