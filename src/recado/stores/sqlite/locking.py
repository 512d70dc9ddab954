"""Sharing SQLite's one write lock with the application."""

import sqlite3
import time

_PERIOD = 2.0
_BUSY_SHARE = 0.6

PAUSE = 0.11
"""A connection that is waiting for the lock tries at least every 100 ms."""


def is_busy(error: BaseException | None) -> bool:
    """Whether an error, however it is wrapped, says that another connection has the lock."""
    while error is not None:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            return True
        error = error.__cause__
    return False


class Courtesy:
    """The lock has no queue, so a worker with a backlog would keep it until the application's
    writes timed out. A busy worker leaves it free for a moment every two seconds instead, by the
    wall clock, so that all of them do so at once.
    """

    def __init__(self) -> None:
        self._period = 0
        self._used = 0.0
        self._pause_until = 0.0

    def used(self, seconds: float) -> None:
        """Count time spent holding the lock, or waiting for it."""
        self._used += seconds

    def owed(self) -> float:
        """How long to stand back. Ask with the lock in hand, so the pause finds it free."""
        now = time.time()
        if (period := int(now / _PERIOD)) != self._period:
            if self._used > _BUSY_SHARE * _PERIOD * (period - self._period):
                self._pause_until = now + PAUSE
            self._period, self._used = period, 0.0
        return min(PAUSE, max(0.0, self._pause_until - now))
