"""`@recado.event`: what ties a class to a topic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from recado.core import settings
from recado.core.encoding import Codec, EncodingError, codec_for, to_json
from recado.core.fidelity import field_names
from recado.errors import ConfigurationError, PublishError
from recado.messaging.topics import check_topic

T = TypeVar("T")

_ATTRIBUTE = "__recado_event__"
_MAX_KEY_LENGTH = 255


Key = str | Callable[[Any], object] | None
Lift = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(eq=False)
class EventType:
    cls: type
    topic: str
    key: Key
    version: int
    upgrade: Mapping[int, Lift]
    expires: float | None

    def __post_init__(self) -> None:
        self.stream = self.topic.partition(".")[0]

    @cached_property
    def codec(self) -> Codec:
        # Built on first use, when the class's forward references can be resolved.
        try:
            return codec_for(self.cls)
        except (NameError, TypeError) as error:
            raise ConfigurationError(f"{self.cls.__name__} cannot be an event: {error}") from error

    def decode(self, payload: str, version: int) -> Any:
        if version < self.version and self.upgrade:
            return self.codec.decode(self._upgraded(payload, version))
        return self.codec.decode(payload)

    def key_of(self, instance: Any) -> str | None:
        if self.key is None:
            return None
        value = getattr(instance, self.key) if isinstance(self.key, str) else self.key(instance)
        if value is None:
            return None
        key = str(value.value if isinstance(value, Enum) else value)
        if len(key) > _MAX_KEY_LENGTH or "\0" in key:
            what = f"{self.cls.__name__}.{self.key}" if isinstance(self.key, str) else "This"
            raise PublishError(
                f"{what} is the key of a message on {self.topic}, so it must be at most "
                f"{_MAX_KEY_LENGTH} characters (it is {len(key)}), and none of them NUL."
            )
        return key

    def _upgraded(self, payload: str, version: int) -> bytes:
        data = msgspec.json.decode(payload)
        for step in sorted(step for step in self.upgrade if step >= version):
            try:
                data = self.upgrade[step](data)
                if not isinstance(data, dict):
                    raise TypeError(f"it must return the payload's dict, not {type(data).__name__}")
            except Exception as error:
                raise EncodingError(f"the upgrade from version {step} raised {error!r}") from error
        return to_json(data)


def event(
    topic: str,
    *,
    key: Key = None,
    version: int = 1,
    upgrade: Mapping[int, Lift] | None = None,
    expires: settings.Duration | None = None,
) -> Callable[[type[T]], type[T]]:
    """Make a dataclass, attrs, msgspec or pydantic class an event on `topic`.

    Args:
        topic: What messages are routed by. Its first segment is their stream.
        key: A field's name, or a function of the event. Within a stream, messages whose keys read
            the same are handled one at a time and in order.
        version: A message of a later version waits for a worker that knows it.
        upgrade: For an earlier version, a function that lifts its payload's dict to the next.
        expires: How long after it falls due a message is still worth handling.
    """
    check_topic(topic)
    settings.count("version", version)
    lifetime = None if expires is None else settings.seconds("expires", expires)
    if not isinstance(upgrade, Mapping | None):
        raise ConfigurationError("upgrade maps each earlier version to a function: {1: lift}.")
    for step, lift in (upgrade or {}).items():
        if not (isinstance(step, int) and 1 <= step < version and callable(lift)):
            raise ConfigurationError(
                f"upgrade maps each earlier version to a function, but it has {step!r}: {lift!r} "
                f"and version={version}."
            )

    def register(cls: type[T]) -> type[T]:
        fields = field_names(cls)
        if fields is None:
            raise ConfigurationError(
                f"{cls.__name__} must be a dataclass, attrs, msgspec or pydantic class. "
                "Put @recado.event above @dataclass."
            )
        if not (key is None or callable(key)) and not (
            isinstance(key, str) and (key in fields or _is_property(cls, key))
        ):
            raise ConfigurationError(
                f"key={key!r} is not a field of {cls.__name__}. It has: {', '.join(fields)}."
            )
        setattr(cls, _ATTRIBUTE, EventType(cls, topic, key, version, upgrade or {}, lifetime))
        return cls

    return register


def event_type_of(cls: Any) -> EventType | None:
    found: EventType | None = getattr(cls, _ATTRIBUTE, None)
    # A subclass would lose its own fields under its parent's topic.
    return found if found is not None and found.cls is cls else None


def _is_property(cls: type, name: str) -> bool:
    return hasattr(cls, name) and not callable(getattr(cls, name))
