"""Finding the field that did not survive a trip through JSON."""

import dataclasses
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any


def field_names(cls: type) -> list[str] | None:
    """The fields of a dataclass, attrs, msgspec or pydantic class; None for any other."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    for attribute in ("__struct_fields__", "__pydantic_fields__"):
        if hasattr(cls, attribute):
            return list(getattr(cls, attribute))
    return None


def first_difference(sent: Any, received: Any, path: str = "$") -> str | None:
    """Where `received` differs from `sent`. It names types, not values, which may be secret."""
    parts = _paired_parts(sent, received)
    if parts is not None:
        differences = (first_difference(a, b, f"{path}{step}") for step, a, b in parts)
        return next(filter(None, differences), None)
    if _same_value(sent, received):
        return None
    if isinstance(sent, float) and received is None:
        return f"JSON has no NaN or infinity - at `{path}`"
    before, after = type(sent).__name__, type(received).__name__
    return f"a `{before}` would come back as a different `{after}` - at `{path}`"


def _paired_parts(sent: Any, received: Any) -> list[tuple[str, Any, Any]] | None:
    if type(sent) is type(received) and (names := field_names(type(sent))) is not None:
        parts = [(f".{n}", getattr(sent, n, None), getattr(received, n, None)) for n in names]
        if extra := getattr(sent, "__pydantic_extra__", None):
            parts.append(("", extra, received.__pydantic_extra__))
        return parts
    if isinstance(sent, Mapping) and isinstance(received, Mapping):
        if sent.keys() == received.keys():
            return [("[...]", value, received[key]) for key, value in sent.items()]
    elif (
        isinstance(sent, list | tuple)
        and isinstance(received, list | tuple)
        and len(sent) == len(received)
    ):
        return [(f"[{i}]", *pair) for i, pair in enumerate(zip(sent, received, strict=True))]
    return None


def _same_value(sent: Any, received: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(received, datetime) and sent.tzinfo:
        # In the hour that daylight saving repeats, no two zones' times compare equal.
        return sent.astimezone(UTC) == received
    if isinstance(sent, Decimal) and isinstance(received, Decimal):
        return not sent.compare_total(received) or sent == received
    return bool(sent == received)
