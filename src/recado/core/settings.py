"""Checks for the numbers that users configure. Each error names the setting."""

import math
from datetime import timedelta

from recado.errors import ConfigurationError

Duration = float | timedelta


def seconds(name: str, value: Duration, *, allow_zero: bool = False) -> float:
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        raise ConfigurationError(f"{name} must be seconds or a timedelta, not {value!r}.")
    if not math.isfinite(amount) or amount < 0 or (amount == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "above zero"
        raise ConfigurationError(f"{name} must be finite and {least}, not {value!r}.")
    return float(amount)


def count(name: str, value: int, *, least: int = 1, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigurationError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r}."
        )
    return value
