"""Every error that recado raises, and the two that a handler raises to steer it."""

import math
from datetime import timedelta


class RecadoError(Exception):
    """The root of recado's errors."""


class ConfigurationError(RecadoError, ValueError):
    """A setting, an event class or a handler cannot work as written."""


class PublishError(RecadoError):
    """`publish` was refused. It wrote nothing, and the transaction is still usable."""


class SchemaError(RecadoError):
    """The database lacks recado's tables, or has a version that this release cannot use."""


class DatabaseUnavailable(RecadoError):
    """The database could not be reached, or failed a request."""


class TransactionError(RecadoError):
    """A handler ended or broke the transaction that must commit with its done mark."""


class Timeout(RecadoError, TimeoutError):
    """A time limit ran out."""


class PermanentError(RecadoError):
    """Raise it in a handler to make the message a dead letter at once."""


class RetryLater(RecadoError):
    """Raise it in a handler to get the message again `after` a while, spending no attempt."""

    def __init__(self, after: float | timedelta) -> None:
        super().__init__(after)
        self.after = after.total_seconds() if isinstance(after, timedelta) else float(after)
        if not math.isfinite(self.after):
            raise ConfigurationError(f"RetryLater needs a finite wait, not {after!r}.")
