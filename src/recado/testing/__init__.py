"""For your own tests: real handlers on a real database, on the test's own connection."""

from recado.testing.kit import AsyncKit, Kit
from recado.testing.stage import Published

__all__ = ["AsyncKit", "Kit", "Published"]
