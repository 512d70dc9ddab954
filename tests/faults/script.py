"""What a test tells its worker to be and to do. It travels as JSON, in the environment."""

from dataclasses import dataclass, field
from typing import Any, Literal

LEASE = 1.0


@dataclass
class Subscription:
    handle: str
    name: str = "work"
    style: Literal["db", "late", "batch"] = "db"
    """`db` and `batch` write and then linger. `late` lingers, then opens `message.transaction`."""
    keyed: bool = True
    """Take `Job`, or else `Chore`."""
    attempts: int = 1
    """One by default, so that a fault wrongly held against a message shows as a dead letter."""
    options: dict[str, Any] = field(default_factory=dict)

    pause: float = 0.0
    """Linger for this long."""
    gated: bool = False
    """Linger until the test opens the gate."""
    quick_until: int = 0
    """Do not linger on lower numbers. A worker that has seen quick messages claims ahead."""
    blocks_loop: bool = False
    """Linger without awaiting, even in an `async def`."""
    fatal: int | None = None
    """Kill the process on the message with this number."""
    dies_after: int | None = None
    """Kill the process at some instant soon after it has begun this many messages."""
    locks_row: bool = False
    """Also add one to the counter, whose only row is then locked until the commit."""
    forwards: bool = False
    """Also publish a `Chore` of the same number."""


@dataclass
class Script:
    url: str
    subscriptions: list[Subscription]
    options: dict[str, Any]
