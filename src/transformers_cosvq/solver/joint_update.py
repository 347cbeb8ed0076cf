"""The CoS-VQ joint update: change several indices and their shared scale together if the true error falls.

All rows are processed in parallel. A sweep takes a few scale groups at a time and slides a window of mutable
positions along them. In shapes, g counts those active groups, n a group's columns and m the window's
positions. With one scale per row, g is 1 and the group is the row.
"""

import torch
from torch import Tensor

from cosvq_kernels.envelope import minimize_surrogate

from .candidate_pools import build_pools
from .codebook import AnyCodebook
from .curvature import compute_majorizer, get_diagonal_blocks
from .scales import FP16_MAX, FP16_MIN_SUBNORMAL, reconstruct_weights, round_to_fp16
from .settings import SolverSettings

_MAX_ACTIVE_GROUPS = 4
_MIN_IMPROVEMENT = 1e-6  # η, as a fraction of the row's error at the start of the sweep
_PROBE_SPREAD = 0.5  # divided by √group, because the optimal scale of a large group changes little


def run_sweep(
    W: Tensor,
    G: Tensor,
    indices: Tensor,
    scales: Tensor,
    group: int,
    codebook: AnyCodebook,
    options: SolverSettings,
) -> tuple[Tensor, Tensor]:
    """Return the indices and scales after a pass over all positions. No row's `(ŵ − w)ᵀ G (ŵ − w)` rises."""
    position_count, group_count, d = indices.shape[1], scales.shape[1], codebook.dim
    # Pad the last group with positions whose Hessian entries are zero.
    padding = group_count * group - position_count
    indices, scales = torch.nn.functional.pad(indices, (0, padding)), scales.clone()
    if padding:
        W, G = torch.nn.functional.pad(W, (0, padding * d)), torch.nn.functional.pad(G, (0, padding * d) * 2)

    error = reconstruct_weights(indices, scales, group, codebook) - W
    gradient = error @ G
    eta = _MIN_IMPROVEMENT * (gradient * error).sum(1).double()
    for first_group in range(0, group_count, _MAX_ACTIVE_GROUPS):
        active = slice(first_group, first_group + _MAX_ACTIVE_GROUPS)
        positions = slice(active.start * group, active.stop * group)
        columns = slice(positions.start * d, positions.stop * d)
        gradient = error @ G[:, columns] if first_group else gradient[:, columns]
        state = _ActiveGroups(
            G[columns, columns], gradient, indices[:, positions], scales[:, active], codebook, options
        )
        for start in range(0, group, options.mutable_positions):
            state.update_window(slice(start, min(start + options.mutable_positions, group)), eta)
        indices[:, positions], scales[:, active] = state.k.transpose(0, 1).flatten(1), state.s.T
        error[:, columns] = reconstruct_weights(indices[:, positions], scales[:, active], group, codebook)
        error[:, columns] -= W[:, columns]
    return indices[:, :position_count], scales


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return torch.linalg.vecdot(x, y).double()


class _ActiveGroups:
    """The state of the g active scale groups of every row.

    With c a group's concatenated codewords and H its block of the Hessian, its error is
    `E s² − 2 P s + const`, where `E = cᵀH c` and `P = cᵀt`. The linear term t depends on the residual of the
    whole row. Caching E and P, in float64, lets an update read only the window's columns.
    """

    def __init__(
        self,
        G: Tensor,
        gradient: Tensor,
        indices: Tensor,
        scales: Tensor,
        codebook: AnyCodebook,
        options: SolverSettings,
    ) -> None:
        self.codebook, self.options = codebook, options
        g, d = scales.shape[1], codebook.dim
        self.k = indices.unflatten(1, (g, -1)).transpose(0, 1).clone()  # [g, rows, positions]
        self.s = scales.T.double()  # [g, rows]
        self.c = codebook[self.k].flatten(2).contiguous()  # [g, rows, n]
        self.blocks = G.unflatten(0, (g, -1)).unflatten(2, (g, -1)).transpose(1, 2)  # [g, g, n, n]
        self.H = self.blocks.diagonal().movedim(-1, 0).contiguous()

        Hc, gradient = self.c @ self.H, gradient.unflatten(1, (g, -1)).transpose(0, 1)
        self.t = scales.T[..., None] * Hc - gradient
        self.E = _dot(self.c, Hc)
        self.P = self.s * self.E - _dot(self.c, gradient)

        self.D = get_diagonal_blocks(self.H, d)
        if options.slack:
            self.majorizer = compute_majorizer(self.H, d)
            self.D = self.D.lerp(self.majorizer, options.slack)
        probe_count = options.probes
        spread = _PROBE_SPREAD / self.k.shape[2] ** 0.5 if probe_count > 1 else 0
        self.probes = torch.linspace(-spread, spread, probe_count, device=G.device).exp()

    def update_window(self, window: slice, eta: Tensor) -> None:
        d = self.codebook.dim
        columns = slice(window.start * d, window.stop * d)
        c, t, H = self.c[..., columns], self.t[..., columns], self.H[:, columns, columns]
        Hc = self.c @ self.H[:, columns].mT

        k, s = self._propose_update(window, c, t, Hc, H)
        e = self.codebook[k].flatten(2) - c
        dE, dP = _dot(e, 2 * Hc + e @ H), _dot(e, t)
        if self.options.slack != 1:
            # The surrogate is not an upper bound here, so use the vertex of the true quadratic.
            s = round_to_fp16((self.P + dP) / (self.E + dE).clamp(min=torch.finfo(torch.float64).tiny))
        self._verify_update(window, columns, k, e, s, dE, dP, eta)

    def _propose_update(
        self, window: slice, c: Tensor, t: Tensor, Hc: Tensor, H: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the indices [g, rows, m] and scales [g, rows] that minimize the separable surrogate Q."""
        d, options = self.codebook.dim, self.options
        s, D = self.s.float()[..., None], self.D[:, window]
        gradient = s * Hc - t

        def split_positions(x: Tensor) -> Tensor:
            return x.unflatten(2, (-1, d)).transpose(1, 2)  # [g, m, rows, d]

        h = split_positions(s * c) @ D - split_positions(gradient)
        probes = (s * self.probes)[:, None].expand(-1, h.shape[1], -1, -1)
        current = self.k[..., window].mT.flatten(0, 1)
        pools = build_pools(
            self.codebook, h.flatten(0, 1), D.flatten(0, 1), probes.flatten(0, 1), current, options.pool_size
        ).unflatten(0, h.shape[:2])

        candidates = self.codebook[pools]  # [g, m, rows, K, d]
        a = _dot(candidates, (candidates.flatten(2, 3) @ D).view_as(candidates))
        b = _dot(candidates, h[..., None, :])

        # Positions outside the window change only with the scale, so they reduce to A0 and B0.
        A0 = (self.E - _dot(c, 2 * Hc - c @ H)).clamp(min=0)
        if options.slack:
            all_c = split_positions(self.c)
            bounds = _dot(all_c, all_c @ self.majorizer)
            A0 = A0.lerp(bounds.sum(1) - bounds[:, window].sum(1), options.slack)
        B0 = self.s * A0 - (self.s * self.E - self.P - _dot(c, gradient))

        choice, scales = minimize_surrogate(
            a.transpose(1, 2), b.transpose(1, 2), A0, B0, FP16_MIN_SUBNORMAL, FP16_MAX
        )
        return pools.transpose(1, 2).gather(-1, choice[..., None])[..., 0], scales

    def _verify_update(
        self,
        window: slice,
        columns: slice,
        k: Tensor,
        e: Tensor,
        s: Tensor,
        dE: Tensor,
        dP: Tensor,
        eta: Tensor,
    ) -> None:
        """Apply each group's proposal if it lowers the true error by `eta`, given the groups before it."""
        group_count = len(self.s)
        for i in range(group_count):
            if i:
                dP[i] = _dot(e[i], self.t[i, :, columns])
            old_scale, new_scale = self.s[i], s[i]
            scale_term = (new_scale - old_scale) * ((new_scale + old_scale) * self.E[i] - 2 * self.P[i])
            index_term = new_scale * (new_scale * dE[i] - 2 * dP[i])
            accepted = scale_term + index_term < -eta

            previous_weights = self.c[i] * old_scale.float()[:, None] if group_count > 1 else None
            self.k[i, :, window] = torch.where(accepted[:, None], k[i], self.k[i, :, window])
            self.c[i, :, columns] = self.codebook[self.k[i, :, window]].flatten(1)
            self.s[i] = torch.where(accepted, new_scale, old_scale)
            self.E[i] += torch.where(accepted, dE[i], 0)
            self.P[i] += torch.where(accepted, dP[i], 0)
            if previous_weights is not None:
                t_change = (self.c[i] * self.s[i].float()[:, None] - previous_weights) @ self.blocks[i]
                t_change[i] = 0
                self.t -= t_change
                self.P -= _dot(self.c, t_change)
