"""Memory-mapped weights, so that a model larger than memory is still an ordinary model.

A mapped tensor becomes resident when it is read. Mapping its file again releases that memory.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from .store import DiskStore

_RELEASE_INTERVAL_BYTES = 1 << 27


class _MappedFile(NamedTuple):
    parameters: Sequence[Tensor]
    map_tensors: Callable[[], Sequence[Tensor]]


class MappedWeights:
    """The parameters of a model that are mapped from files. An instance is false if there are none."""

    def __init__(self) -> None:
        self._files: dict[Tensor, _MappedFile] = {}
        # The model's dtype for each parameter that is still mapped in another one.
        self.unconverted: dict[Tensor, torch.dtype] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def add(self, parameters: Sequence[Tensor], map_tensors: Callable[[], Sequence[Tensor]]) -> None:
        """Back `parameters`, which must never be modified, by the tensors that `map_tensors` returns."""
        file = _MappedFile(parameters, map_tensors)
        self._files |= dict.fromkeys(parameters, file)
        self._remap_file(file)

    def release(self, module: nn.Module) -> None:
        """Release the resident pages of every file that holds a parameter of `module`."""
        files = (self._files[parameter] for parameter in module.parameters() if parameter in self._files)
        for file in {id(file): file for file in files}.values():
            self._remap_file(file)

    def iter_tensors(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor of the state dict once, in the model's dtype, releasing pages on the way."""
        resident_bytes = 0
        names = {tensor: name for name, tensor in model.state_dict(keep_vars=True).items()}
        for tensor, name in names.items():
            yield name, tensor.detach().to(self.unconverted.get(tensor, tensor.dtype))
            resident_bytes += tensor.nbytes
            if resident_bytes > _RELEASE_INTERVAL_BYTES:
                self.release(model)
                resident_bytes = 0
        self.release(model)

    def convert_dtypes(self, model: nn.Module, store: "DiskStore") -> None:
        """Write every `unconverted` parameter to `store` in the model's dtype, and map it from there."""
        for name, parameter in model.named_parameters():
            if dtype := self.unconverted.pop(parameter, None):
                key, source_file = f"converted/{name}", self._files[parameter]
                if key not in store:
                    store.save(key, [parameter.to(dtype)])
                self.add([parameter], partial(store.load_mapped, key))
                self._remap_file(source_file)

    def _remap_file(self, file: _MappedFile) -> None:
        for parameter, tensor in zip(file.parameters, file.map_tensors(), strict=True):
            if self._files[parameter] is file:
                parameter.data = tensor
