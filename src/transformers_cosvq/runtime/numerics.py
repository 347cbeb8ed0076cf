"""The compute precision of a run, and checks for values that are not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def force_float32() -> Iterator[None]:
    """Override the caller's default dtype, default device, autocast and matmul precision.

    Hessians and the solver's acceptance test subtract large sums, which TF32 and BF16 round too coarsely.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # the global setting is unreadable once a per-backend one is set
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def get_compute_dtype(device: torch.device) -> torch.dtype | None:
    """Return `None` for the model's dtype. Most CPUs multiply 16-bit floats far slower than float32."""
    return torch.float32 if device.type == "cpu" else None


def to_compute_device(hidden: Tensor, device: torch.device) -> Tensor:
    return hidden.to(device, get_compute_dtype(device))


def make_non_finite_error(description: str, model_dtype: torch.dtype | None) -> ValueError:
    """`description` is a plural noun phrase. For a `model_dtype` of float16, the error suggests bfloat16."""
    message = f"{description} are not finite"
    if model_dtype == torch.float16:
        message += ' in float16, whose limit is 65504; use dtype="bfloat16" (--dtype bfloat16)'
    return ValueError(message)


def check_finite(description: str, *tensors: Tensor, model_dtype: torch.dtype | None = None) -> None:
    """Raise `make_non_finite_error(description, model_dtype)` if a tensor holds a NaN or an infinity."""
    if not all(torch.stack(tensor.detach().aminmax()).isfinite().all() for tensor in tensors):
        raise make_non_finite_error(description, model_dtype)


@contextmanager
def check_module_outputs(model: Any, label: str) -> Iterator[None]:
    """Raise at the first submodule of `model` whose output is not finite. `label` describes the model."""
    dtype = model.dtype

    def check_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) and output else output
        if isinstance(tensor, Tensor) and not tensor.isfinite().all():
            raise make_non_finite_error(f"the {label} model's outputs at {name}", dtype)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_hook(partial(check_output, name)))
        yield
