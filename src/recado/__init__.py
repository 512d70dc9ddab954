"""Messages between services that take effect exactly once."""

from recado.errors import (
    ConfigurationError,
    DatabaseUnavailable,
    PermanentError,
    PublishError,
    RecadoError,
    RetryLater,
    SchemaError,
    Timeout,
    TransactionError,
)
from recado.messaging.bus import Bus
from recado.messaging.event import event
from recado.messaging.message import Message
from recado.messaging.registry import Handlers
from recado.messaging.subscription import Redelivery

__all__ = [
    "Bus",
    "ConfigurationError",
    "DatabaseUnavailable",
    "Handlers",
    "Message",
    "PermanentError",
    "PublishError",
    "RecadoError",
    "Redelivery",
    "RetryLater",
    "SchemaError",
    "Timeout",
    "TransactionError",
    "event",
]
