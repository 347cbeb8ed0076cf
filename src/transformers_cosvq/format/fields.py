"""Declarative field validation for frozen dataclasses, through `huggingface_hub.dataclasses.strict`."""

from collections.abc import Callable, Iterable
from dataclasses import field, fields, make_dataclass
from functools import cache
from typing import Any, get_args


def constrained_field(expected: str, is_valid: Callable[[Any], bool] | None = None, **options: Any) -> Any:
    """Declare a field whose value must match its annotation and, unless it is `None`, pass `is_valid`.

    `expected` completes the error message "<field> must be ...". `options` go to `dataclasses.field`.
    """

    def validate_value(value: Any) -> None:
        if is_valid and value is not None and (isinstance(value, bool) or not is_valid(value)):
            raise ValueError(expected)

    return field(metadata={"expected": expected, "validator": validate_value}, **options)


def range_field(low: float, high: float, **options: Any) -> Any:
    """Declare a numeric field with inclusive bounds. An integer field must have an `int` as `high`."""
    expected = f"{'an integer' if isinstance(high, int) else 'a number'} from {low} to {high:.10g}"
    return constrained_field(expected, lambda value: low <= value <= high, **options)


def choice_field(choices: Iterable[Any], **options: Any) -> Any:
    allowed = list(choices)
    return constrained_field(f"one of {allowed}", allowed.__contains__, **options)


def validate_fields(instance: Any, prefix: str = "") -> None:
    """Raise a one-line `ValueError` for the first invalid field of `instance`, with `prefix` on its name."""
    from huggingface_hub.errors import StrictDataclassError

    dataclass_type: type = type(instance)
    strict_instance = _build_strict_class(dataclass_type)()
    for definition in fields(instance):
        name, value = definition.name, getattr(instance, definition.name)
        try:
            setattr(strict_instance, name, value)
        except StrictDataclassError:
            raise ValueError(
                f"{prefix}{name} must be {definition.metadata['expected']}, got {value!r}"
            ) from None


@cache
def _build_strict_class(dataclass_type: type) -> type:
    """Return a mutable `strict` dataclass with the same fields, in which `float` also admits `int`.

    `strict` validates in `__setattr__`, which the `__init__` of a frozen dataclass bypasses.
    """
    from huggingface_hub.dataclasses import strict  # imports an HTTP client, too slow for `cosvq --help`

    definitions = []
    for definition in fields(dataclass_type):
        annotation: Any = definition.type
        if float in (annotation, *get_args(annotation)):
            annotation |= int
        definitions.append((definition.name, annotation, field(metadata=definition.metadata)))
    return strict(make_dataclass(dataclass_type.__name__, definitions, init=False))


def check_number(name: str, value: Any, low: float, high: float, integer: bool = False) -> None:
    """Raise a `ValueError` unless `value` is a number from `low` to `high`, and an `int` if `integer`."""
    allowed_types = int if integer else (int, float)
    if isinstance(value, bool) or not isinstance(value, allowed_types) or not low <= value <= high:
        expected = "an integer" if integer else "a number"
        raise ValueError(f"{name} must be {expected} from {low} to {high:.10g}, got {value!r}")
