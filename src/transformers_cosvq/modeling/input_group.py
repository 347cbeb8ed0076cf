"""Linear layers that read one input, such as the query, key and value projections."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputGroup:
    """Layers that read the same tensor. They share one Hessian and, by default, their column scales."""

    layer_names: tuple[str, ...]  # in execution order

    @property
    def first_name(self) -> str:
        return self.layer_names[0]

    def add_prefix(self, prefix: str) -> "InputGroup":
        """Return the group as named from an ancestor, within which its parent module is `prefix`."""
        return InputGroup(tuple(f"{prefix}.{name}" for name in self.layer_names))
