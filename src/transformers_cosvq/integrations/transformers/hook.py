"""Register `"cosvq"` with transformers without importing transformers or the quantizer.

transformers has no plugin discovery, so an import hook adds lazy entries to its quantizer registry when that
module is imported. This module runs at interpreter startup: keep it free of imports.
"""

import sys

from ...name import QUANT_METHOD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

REGISTRY_MODULE = "transformers.quantizers.auto"


class LazyRegistryEntry:
    """A proxy for the config class or the quantizer class, replaced when `quantizer.py` is imported."""

    def from_dict(self, *arguments: "Any", **options: "Any") -> object:
        from .quantizer import CosVQConfig

        return CosVQConfig.from_dict(*arguments, **options)

    def __call__(self, *arguments: "Any", **options: "Any") -> object:
        from .quantizer import CosVQHfQuantizer

        return CosVQHfQuantizer(*arguments, **options)


class RegistryImportHook:
    """A meta path finder that wraps the registry module's loader to add the lazy entries after import."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != REGISTRY_MODULE:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == REGISTRY_MODULE:  # a zip archive has one loader for all its modules
                    add_lazy_entries(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def add_lazy_entries(registry: "ModuleType") -> None:
    for mapping in (registry.AUTO_QUANTIZATION_CONFIG_MAPPING, registry.AUTO_QUANTIZER_MAPPING):
        mapping.setdefault(QUANT_METHOD, LazyRegistryEntry())


def install_hook() -> None:
    """Install the import hook. Idempotent: the package import and the `.start` file both call it."""
    if REGISTRY_MODULE in sys.modules:
        add_lazy_entries(sys.modules[REGISTRY_MODULE])
    elif not any(isinstance(finder, RegistryImportHook) for finder in sys.meta_path):
        sys.meta_path.insert(0, RegistryImportHook())
