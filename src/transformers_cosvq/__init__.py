"""Run transformers language models in about 2 bits per weight.

`transformers_cosvq.start` (`.pth` before Python 3.15) imports this module at interpreter startup, so its
public names are imported lazily.
"""

from .integrations.transformers import hook

TYPE_CHECKING = False  # importing `typing` would add milliseconds to interpreter startup
if TYPE_CHECKING:
    from .config import CosVQConfig
    from .integrations.optimum import CosVQQuantizer as CosVQQuantizer
    from .nn import CosVQLinear
    from .options import SolverOptions

__all__ = ["CosVQConfig", "CosVQLinear", "SolverOptions"]
_MODULES = {
    "CosVQConfig": ".integrations.transformers.quantizer",
    "CosVQLinear": ".nn",
    "CosVQQuantizer": ".integrations.optimum",  # not in `__all__`, since it needs an extra
    "SolverOptions": ".options",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


hook.install_hook()
