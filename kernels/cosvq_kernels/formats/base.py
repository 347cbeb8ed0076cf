"""The interface that every weight format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from ..layout import MAX_HADAMARD, MAX_HARTLEY, Layout
from ..packed import LinearKernel, PackedMatrix, RowKernel, TensorSpec

if TYPE_CHECKING:
    from ..gpu.launcher import TritonKernel


class WeightFormat(ABC):
    """How a matrix is stored, validated and decoded, and which kernels multiply by it.

    A format sets `name` and `dims`, implements the abstract methods, and has a single instance. The rotation,
    the column scale and the bias are the same for all formats, so decoding ends in the rotated basis.
    Import kernels inside the `choose_*` methods: Numba and Triton are slow to import, and optional.
    """

    name: ClassVar[str]
    dims: ClassVar[Mapping[float, int]]  # bits per weight -> `Layout.dim`
    # Subclass these to add sizes or tensors. Operators and modules pass on every field.
    layout_class: ClassVar[type[Layout]] = Layout
    matrix_class: ClassVar[type[PackedMatrix]] = PackedMatrix

    def __init__(self) -> None:
        names = (field.name for field in fields(self.matrix_class))
        self.tensor_names = tuple(name for name in names if name not in ("format", "layout"))

    # Storage

    @abstractmethod
    def get_tensor_specs(self, layout: Layout) -> dict[str, TensorSpec]:
        """Return the shape and dtype of every tensor in `tensor_names`."""

    @abstractmethod
    def select_tiles(self, matrix: PackedMatrix, tiles: Tensor) -> PackedMatrix:
        """Return a matrix with the 32 rows of every tile in `tiles` [count], including padding rows."""

    @abstractmethod
    def measure_distortion(self, codebook: Tensor) -> float:
        """Return the mean squared error of quantizing unit Gaussians with the stored `codebook`."""

    # Validation. Extend these with the format's own limits.

    def check_layout(self, layout: Layout) -> None:
        """Raise `ValueError` unless the kernels support `layout`."""
        if layout.rows < 1 or layout.columns < 1:
            raise ValueError(f"rows and columns must be at least 1, got {layout.rows} x {layout.columns}")
        if layout.dim not in self.dims.values():
            dims = sorted(self.dims.values())
            raise ValueError(f"dim must be one of {dims} in the {self.name} format, got {layout.dim}")
        if layout.rotation < 1 or layout.hadamard_size > MAX_HADAMARD or layout.hartley_size > MAX_HARTLEY:
            raise ValueError(
                f"rotation must be a power of two up to {MAX_HADAMARD} times an odd number up to "
                f"{MAX_HARTLEY}, got {layout.rotation}"
            )
        if layout.group < 0:
            raise ValueError(f"group must be at least 0, got {layout.group}")

    def find_invalid_values(self, matrix: PackedMatrix) -> Iterator[tuple[str, str]]:
        """Yield (tensor name, description) for the values that a checkpoint must not hold.

        Every bit pattern of `indices` must be valid: the self-check runs kernels on random bytes.
        """
        for name, tensor in matrix.named_tensors.items():
            if tensor.is_floating_point() and not tensor.isfinite().all():
                yield name, "values that are not finite"

    # Dequantization in PyTorch, which defines the expected result of every kernel

    @abstractmethod
    def decode_chunks(self, matrix: PackedMatrix, chunks: Iterable[slice]) -> Iterator[Tensor]:
        """Yield float32 weights [rows, padded_columns] for every row range. A range starts at a tile.

        The weights include `matrix.scales`, and must be differentiable in them.
        """

    @abstractmethod
    def decode_rows(self, matrix: PackedMatrix, rows: Tensor) -> Tensor:
        """Return the same weights for `rows` [count] only. Raise `IndexError` for a row out of range."""

    # Kernel choice. The result is cached for the operands' shapes and dtypes.

    @abstractmethod
    def supports_simd(self, layout: Layout) -> bool:
        """Return whether a CPU kernel for the instruction sets in `cpu.targets.TARGETS` supports `layout`."""

    @abstractmethod
    def choose_cpu_kernel(
        self, target: str, x: Tensor, matrix: PackedMatrix, bias: Tensor | None
    ) -> LinearKernel:
        """Return the kernel for FP32 or BF16 `x`. `target` is "portable" unless `supports_simd`."""

    @abstractmethod
    def choose_gpu_kernel(self, x: Tensor, matrix: PackedMatrix) -> "TritonKernel":
        """Return the Triton kernel for `linear`."""

    @abstractmethod
    def choose_gpu_row_kernel(self, matrix: PackedMatrix) -> RowKernel:
        """Return the Triton kernel for `select_rows`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy by name, so that formats compare by identity."""
        from . import get_format

        return get_format, (self.name,)

    def __repr__(self) -> str:
        return f"<{self.name} weight format>"
