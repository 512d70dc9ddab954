"""Topics, the patterns that match them, and the lanes that keep one key's messages in order."""

import re
from fnmatch import fnmatchcase
from hashlib import blake2b

from recado.errors import ConfigurationError

_TOPIC = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
_MAX_LENGTH = 200


def check_topic(topic: str, *, pattern: bool = False) -> str:
    if not (
        isinstance(topic, str)
        and len(topic) <= _MAX_LENGTH
        and _TOPIC.fullmatch(topic.replace("*", "x") if pattern else topic)
    ):
        raise ConfigurationError(
            f"{topic!r} is not a topic. Write up to {_MAX_LENGTH} ASCII letters, digits, _ and -, "
            f"in segments joined by dots, like 'orders.{'*' if pattern else 'placed'}'."
        )
    return topic


def matches(topic: str, pattern: str) -> bool:
    """`*` stands for any text, dots included."""
    return fnmatchcase(topic, pattern)


def lane_of(stream: str, key: str) -> int:
    """A number for a key within its stream. Keys that collided would only share an order."""
    digest = blake2b(f"{stream}.{key}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
