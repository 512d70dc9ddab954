"""`@recado.event`: what ties a class to a topic."""

from collections.abc import Callable
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar

from recado.core import settings
from recado.core.encoding import Codec, codec_for
from recado.core.fidelity import field_names
from recado.errors import ConfigurationError, PublishError
from recado.messaging.topics import check_topic

T = TypeVar("T")

_ATTRIBUTE = "__recado_event__"
_MAX_KEY_LENGTH = 255


class EventType:
    def __init__(self, cls: type, topic: str, key: str | None, version: int) -> None:
        self.cls = cls
        self.topic = topic
        self.stream = topic.partition(".")[0]
        self.version = version
        self._key = key

    @cached_property
    def codec(self) -> Codec:
        # Built on first use, when the class's forward references can be resolved.
        try:
            return codec_for(self.cls)
        except (NameError, TypeError) as error:
            raise ConfigurationError(f"{self.cls.__name__} cannot be an event: {error}") from error

    def key_of(self, instance: Any) -> str | None:
        value = None if self._key is None else getattr(instance, self._key)
        if value is None:
            return None
        key = str(value.value if isinstance(value, Enum) else value)
        if len(key) > _MAX_KEY_LENGTH or "\0" in key:
            raise PublishError(
                f"{self.cls.__name__}.{self._key} is its key, so it must be at most "
                f"{_MAX_KEY_LENGTH} characters (it is {len(key)}), and none of them NUL."
            )
        return key


def event(topic: str, *, key: str | None = None, version: int = 1) -> Callable[[type[T]], type[T]]:
    """Make a dataclass, attrs, msgspec or pydantic class an event on `topic`.

    `key` names a field. Messages whose topics start with the same segment, and whose keys read
    the same, are handled one at a time and in order.
    """
    check_topic(topic)
    settings.count("version", version)

    def register(cls: type[T]) -> type[T]:
        fields = field_names(cls)
        if fields is None:
            raise ConfigurationError(
                f"{cls.__name__} must be a dataclass, attrs, msgspec or pydantic class. "
                "Put @recado.event above @dataclass."
            )
        if key is not None and not (
            isinstance(key, str) and (key in fields or _is_property(cls, key))
        ):
            raise ConfigurationError(
                f"key={key!r} is not a field of {cls.__name__}. It has: {', '.join(fields)}."
            )
        setattr(cls, _ATTRIBUTE, EventType(cls, topic, key, version))
        return cls

    return register


def event_type_of(cls: Any) -> EventType | None:
    found: EventType | None = getattr(cls, _ATTRIBUTE, None)
    # A subclass would lose its own fields under its parent's topic.
    return found if found is not None and found.cls is cls else None


def _is_property(cls: type, name: str) -> bool:
    return hasattr(cls, name) and not callable(getattr(cls, name))
