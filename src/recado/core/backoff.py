"""How long to wait before trying again."""

import random


def ceiling(failures: int, base: float, cap: float) -> float:
    """min(cap, base·2ⁿ), where n + 1 tries have failed."""
    doublings = min(failures - 1, 128)  # a float overflows past 1,023
    return min(cap, base * 2.0**doublings)


def full_jitter(failures: int, base: float, cap: float) -> float:
    return random.uniform(0, ceiling(failures, base, cap))
