"""Lower-envelope minimization of the surrogate `Q(s, k)`: the PyTorch reference, and dispatch to Triton."""

from functools import partial

import torch
from torch import Tensor

from . import gpu
from .self_check import check_once


def minimize_surrogate(
    a: Tensor, b: Tensor, A0: Tensor, B0: Tensor, min_scale: float, max_scale: float
) -> tuple[Tensor, Tensor]:
    """Minimize `Q(s, k) = A0 s² − 2 B0 s + Σ_i (a_ik s² − 2 b_ik s)` exactly, with the fastest kernel.

    a, b [..., m, K] hold K candidates for each of m positions. A0, B0 [...] sum the fixed positions.
    Returns the best candidate per position [..., m] and the best FP16 scale within the bounds [...].
    """
    if gpu.has_kernels(a):
        measure_error = partial(_measure_triton_error, a, min_scale, max_scale)
        check_once("Triton envelope", (a.shape[-2:], a.dtype), a.device, measure_error, tolerance=0)
        return minimize_surrogate_triton(a, b, A0, B0, min_scale, max_scale)
    return minimize_surrogate_reference(a, b, A0, B0, min_scale, max_scale)


def compute_lower_envelope(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower envelope of the lines `a_k s − 2 b_k` for s > 0.

    a, b [..., K] -> the line indices in order of increasing s [..., K], and the breakpoints [..., K − 1].
    An envelope of fewer than K lines repeats its last line, with breakpoints at infinity.
    """
    lines, breakpoints = [b.argmax(-1, keepdim=True)], [torch.zeros_like(a[..., :1])]
    for _ in range(a.shape[-1] - 1):
        slope_gap = a.gather(-1, lines[-1]) - a
        crossings = torch.where(slope_gap > 0, 2 * (b.gather(-1, lines[-1]) - b) / slope_gap, torch.inf)
        crossing, line = crossings.min(-1, keepdim=True)
        lines.append(torch.where(crossing < torch.inf, line, lines[-1]))
        breakpoints.append(torch.maximum(crossing, breakpoints[-1]))  # monotonic despite rounding
    return torch.cat(lines, -1), torch.cat(breakpoints, -1)[..., 1:]


def minimize_surrogate_reference(
    a: Tensor,
    b: Tensor,
    A0: Tensor,
    B0: Tensor,
    min_scale: float,
    max_scale: float,
    scale_dtype: torch.dtype = torch.float16,
) -> tuple[Tensor, Tensor]:
    """Implement `minimize_surrogate` in PyTorch, for scales that are representable in `scale_dtype`.

    The optimal candidates lie on the envelope at the optimal scale, so they belong to one of the intervals
    between breakpoints. Each interval's quadratic is evaluated at the representable scale nearest its
    vertex. That scale may lie outside the interval, but the pair is still feasible and its value exact.
    """
    lines, breakpoints = compute_lower_envelope(a, b)
    order = breakpoints.flatten(-2).argsort(dim=-1, stable=True)

    def sum_per_interval(coefficients: Tensor, constant: Tensor) -> Tensor:
        on_envelope = coefficients.gather(-1, lines)
        first = on_envelope[..., 0].sum(-1) + constant
        return torch.cat([first[..., None], on_envelope.diff().flatten(-2).gather(-1, order)], -1).cumsum(-1)

    A, B = sum_per_interval(a, A0), sum_per_interval(b, B0)
    vertices = B / A.clamp(min=torch.finfo(A.dtype).tiny)
    s = vertices.clamp(min_scale, max_scale).to(scale_dtype).to(A.dtype)
    best = (s * (A * s - 2 * B)).argmin(-1, keepdim=True)

    is_before_best = torch.arange(order.shape[-1], device=a.device) < best
    is_crossed = torch.zeros_like(is_before_best).scatter(-1, order, is_before_best).view(breakpoints.shape)
    return lines.gather(-1, is_crossed.sum(-1, keepdim=True))[..., 0], s.gather(-1, best)[..., 0]


def minimize_surrogate_triton(
    a: Tensor, b: Tensor, A0: Tensor, B0: Tensor, min_scale: float, max_scale: float
) -> tuple[Tensor, Tensor]:
    from .gpu import envelope  # requires Triton

    return envelope.minimize(a, b, A0, B0, min_scale, max_scale)


def _measure_triton_error(like: Tensor, min_scale: float, max_scale: float) -> float:
    """Count the wrong outputs for random coefficients with the m, K, dtype and device of `like`."""
    generator = torch.Generator("cpu").manual_seed(0)
    a, noise = torch.rand((2, 20, *like.shape[-2:]), generator=generator, dtype=like.dtype, device="cpu")
    inputs = (a + 0.1, a.sqrt() + 0.2 * noise, a[:, 0, 0], noise[:, 0, 0])
    a, b, A0, B0 = (tensor.to(like.device) for tensor in inputs)
    actual = minimize_surrogate_triton(a, b, A0, B0, min_scale, max_scale)
    expected = minimize_surrogate_reference(*inputs, min_scale, max_scale)
    return sum(int((output.cpu() != target).sum()) for output, target in zip(actual, expected, strict=True))
