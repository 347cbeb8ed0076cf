"""The weight formats. To add one, implement `base.WeightFormat` in a new module and list it in `FORMATS`."""

from .base import WeightFormat
from .chained import CHAINED
from .free import FREE
from .int8 import INT8
from .signed import SIGNED

__all__ = ["CHAINED", "FORMATS", "FREE", "INT8", "SIGNED", "WeightFormat", "get_format"]

FORMATS: dict[str, WeightFormat] = {
    weight_format.name: weight_format for weight_format in (SIGNED, CHAINED, FREE, INT8)
}


def get_format(name: str) -> WeightFormat:
    if name not in FORMATS:
        raise ValueError(f"the weight format must be one of {list(FORMATS)}, got {name!r}")
    return FORMATS[name]
