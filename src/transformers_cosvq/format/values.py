"""Validation of stored tensor values, beyond shapes and dtypes."""

from cosvq_kernels import PackedMatrix

from .layer_spec import MatrixSpec


def check_values(matrix: PackedMatrix) -> None:
    """Raise a `ValueError` that starts with the stored name of the first invalid tensor."""
    for name, description in matrix.format.find_invalid_values(matrix):
        raise ValueError(f"{MatrixSpec.get_stored_name(name)} holds {description}")
