"""The output-side Hessian: the cost of an error in a layer's outputs to the model's predictions."""

from dataclasses import dataclass

import torch
from torch import Tensor

# H is estimated from a few thousand tokens, and undamped error feedback would amplify its noise.
_DAMPING = 1.25
# Added to the diagonal, relative to its median: a row with small gradients here may matter on other text.
_MIN_RELATIVE_DIAGONAL = 0.25
_POWER_ITERATIONS = 2


@dataclass
class OutputMetric:
    """`H = diag(weight) (I + V Vᵀ) diag(weight)`. A weight error E costs `tr(H E G Eᵀ)`, as in YAQA.

    The low rank bounds the memory use and drops the noisiest directions.
    """

    weight: Tensor  # [rows]
    V: Tensor  # [rows, rank]

    @classmethod
    def identity(cls, W: Tensor) -> "OutputMetric":
        """Return the identity metric for the rows of W, in which they are independent."""
        return cls(W.new_ones(len(W)), W.new_zeros(len(W), 0))

    @classmethod
    def fit(cls, H: Tensor, rank: int) -> "OutputMetric":
        """Approximate H [rows, rows], the second moment of the gradients at the layer's outputs."""
        variances = H.diagonal()
        if not variances.any():
            return cls.identity(H)
        median = variances[variances > 0].median()
        row_std = (variances / median + _MIN_RELATIVE_DIAGONAL).sqrt()
        correlation = (H / median).div_(row_std).div_(row_std[:, None])
        generator = torch.Generator().manual_seed(0)
        basis = torch.randn(len(H), min(rank, len(H)), generator=generator).to(H.device)
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr(correlation @ basis).Q
        eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ correlation @ basis)
        # The diagonal carries the mean of the dropped eigenvalues, so subtract it from the retained ones.
        noise_floor = (correlation.trace() - eigenvalues.sum()) / max(1, len(H) - len(eigenvalues))
        U = basis @ eigenvectors * (eigenvalues - noise_floor).clamp(min=0).sqrt()
        residual_std = ((1 - U.square().sum(1)).clamp(min=0) + _DAMPING).sqrt()
        return cls(row_std * residual_std, U / residual_std[:, None])

    def to(self, device: torch.device | str) -> "OutputMetric":
        return OutputMetric(self.weight.to(device), self.V.to(device))

    @property
    def diagonal(self) -> Tensor:
        return self.weight.square() * (1 + self.V.square().sum(1))

    @property
    def feedback_gain(self) -> Tensor:
        """The fraction of the cost that remains when each row's error is fed back to all later rows."""
        log_determinant = torch.logdet(self._compute_regularized_gram(self.V))
        return ((log_determinant - self.V.square().sum(1).log1p().sum()) / len(self.V)).exp()

    def project_errors(self, rows: Tensor, errors: Tensor) -> Tensor:
        """Project the `errors` of `rows` onto V: [rank, n], additive over rows."""
        return (self.V[rows] * self.weight[rows, None]).T @ errors

    def compute_error_feedback(self, rows: Tensor, unsolved_rows: Tensor, projected_errors: Tensor) -> Tensor:
        """Return the target offsets of `rows` with which all `unsolved_rows` best cancel `projected_errors`.

        `unsolved_rows` includes `rows`.
        """
        gram = self._compute_regularized_gram(self.V[unsolved_rows])
        coefficients = torch.linalg.solve(gram, self.V[rows].T).T
        return (coefficients / -self.weight[rows, None]) @ projected_errors

    @staticmethod
    def _compute_regularized_gram(V: Tensor) -> Tensor:
        return torch.eye(V.shape[1], device=V.device).addmm(V.T, V)
