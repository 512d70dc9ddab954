"""Reading a handler's annotations, to learn what it needs."""

import inspect
import itertools
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from recado.core.database import Dialect
from recado.errors import ConfigurationError
from recado.messaging.event import EventType, event_type_of
from recado.messaging.handle import SUPPORTED, Handle, handle_for
from recado.messaging.message import Message

Role = Literal["event", "message", "db", "bus"]

_UNIONS = (typing.Union, types.UnionType)


class Handler:
    def __init__(
        self, function: Callable[..., Any], patterns: Sequence[str], dialect: Dialect, bus: object
    ) -> None:
        self.function = function
        self.name: str = getattr(function, "__qualname__", None) or repr(function)
        self.blocking = not (
            inspect.iscoroutinefunction(function)
            or inspect.iscoroutinefunction(inspect.unwrap(function))  # behind a plain decorator
            or inspect.iscoroutinefunction(type(function).__call__)
        )
        self.bus = bus
        self.parameters: dict[Role, str] = {}
        self.events: dict[str, EventType] = {}
        self.handle: type[Handle] | None = None
        self.db_annotation: Any = None
        self._dialect = dialect
        self._lists: set[bool] = set()

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            self._refuse("is a generator, so calling it would run nothing. Remove the yield.")
        for parameter, annotation in self._annotated_parameters():
            role = self._role_of(parameter.name, annotation)
            if role in self.parameters:
                self._refuse(
                    f"asks for the {role} twice, as `{self.parameters[role]}` and "
                    f"`{parameter.name}`. Keep one; for several event types, write `A | B`."
                )
            self.parameters[role] = parameter.name
        self._check_subject(patterns)
        self.patterns = list(self.events or patterns)
        self.batch = True in self._lists
        self.wants_message = "message" in self.parameters
        self.call = self._caller()

    def handle_of(self, annotation: Any) -> type[Handle] | None:
        """The handle behind an annotation, if it is one. Raises if this handler cannot use it."""
        origin = get_origin(annotation) or annotation
        # Django's `connection` is an instance, and the only name that its users know.
        handle = handle_for(origin if isinstance(origin, type) else type(origin))
        if handle is None:
            return None
        name = getattr(origin, "__name__", "connection")
        if handle.blocking and not self.blocking:
            self._refuse(f"is async, but this {name} blocks. Use a plain def, or an async handle.")
        if self.blocking and not handle.blocking:
            self._refuse(f"is a plain def, but this {name} is async. Use async def.")
        if self._dialect not in handle.dialects:
            self._refuse(
                f"asks for a {origin.__module__}.{name}, but the bus is on {self._dialect}. "
                "Ask for a handle of that database."
            )
        return handle

    def _annotated_parameters(self) -> list[tuple[inspect.Parameter, Any]]:
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except (TypeError, ValueError):
            self._refuse("is not a function.")
        target = inspect.unwrap(getattr(self.function, "func", self.function))
        namespace = getattr(
            target if inspect.isroutine(target) else target.__call__, "__globals__", {}
        )
        found = []
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            annotation = self._resolve(parameter.name, parameter.annotation, namespace)
            if parameter.default is parameter.empty or self._provides(annotation):
                found.append((parameter, annotation))
        return found

    def _resolve(self, name: str, annotation: Any, namespace: dict[str, Any]) -> Any:
        try:
            holder = types.SimpleNamespace(__annotations__={name: annotation})
            return _simplified(typing.get_type_hints(holder, namespace)[name])
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            if isinstance(error, TypeError) and isinstance(annotation, str) and "[" in annotation:
                # asyncpg's classes are generic only in its stubs.
                return self._resolve(name, annotation.partition("[")[0], namespace)
            self._refuse(
                f"has an annotation on `{name}` that cannot be resolved: {error}. Define or "
                "import it at the top of the module, outside `if TYPE_CHECKING`."
            )

    def _provides(self, annotation: Any) -> bool:
        return bool(
            annotation in (Message, type(self.bus), list[Message])
            or _events_in(annotation)
            or self.handle_of(annotation)
        )

    def _role_of(self, name: str, annotation: Any) -> Role:
        is_list = get_origin(annotation) is list
        if annotation in (Message, list[Message]):
            self._lists.add(is_list)
            return "message"
        if events := _events_in(annotation):
            self._lists.add(is_list)
            for event in events:
                if self.events.setdefault(event.topic, event) is not event:
                    self._refuse(f"takes two classes for the topic {event.topic!r}. Keep one.")
                event.codec  # noqa: B018 - a class that cannot be decoded fails here, not later
            return "event"
        if (
            isinstance(annotation, type)
            and isinstance(self.bus, annotation)
            and annotation is not object
        ):
            return "bus"
        if handle := self.handle_of(annotation):
            self.handle, self.db_annotation = handle, get_origin(annotation) or annotation
            return "db"
        problem = (
            "has no annotation"
            if annotation is inspect.Parameter.empty
            else f"is a {inspect.formatannotation(annotation)}, which recado cannot provide"
        )
        return self._refuse(
            f"has a parameter `{name}` that {problem}. Annotate it with a class decorated with "
            f"@recado.event (or a list of one), recado.Message, recado.Bus, or {SUPPORTED}."
        )

    def _check_subject(self, patterns: Sequence[str]) -> None:
        if len(self._lists) > 1:
            self._refuse("mixes a batch with one message. Use list[Event] with list[Message].")
        if patterns and self.events:
            self._refuse(
                "has both topics= and an event parameter. Drop topics=, or take a recado.Message "
                "in place of the event."
            )
        if patterns and "message" not in self.parameters:
            self._refuse("subscribes with topics=, so it needs a recado.Message parameter.")
        if not patterns and not self.events:
            self._refuse(
                "takes no event. Annotate a parameter with a class decorated with @recado.event, "
                'or pass topics="orders.*" and take a recado.Message.'
            )

    def _caller(self) -> Callable[[Any, Any, Any], Any]:
        """A call with (event, message, db), short for the usual signatures since it is hot."""
        function, bus = self.function, self.bus
        role_of = {name: role for role, name in self.parameters.items()}
        leading = itertools.takewhile(
            lambda parameter: parameter.name in role_of and parameter.kind < parameter.KEYWORD_ONLY,
            inspect.signature(function).parameters.values(),
        )
        positional = [role_of.pop(parameter.name) for parameter in leading]
        if not role_of and positional == ["event"]:
            return lambda event, message, db: function(event)
        if not role_of and positional == ["event", "db"]:
            return lambda event, message, db: function(event, db)

        def call(event: Any, message: Any, db: Any) -> Any:
            values = {"event": event, "message": message, "db": db, "bus": bus}
            named = {name: values[role] for name, role in role_of.items()}
            return function(*map(values.get, positional), **named)

        return call

    def _refuse(self, problem: str) -> NoReturn:
        raise ConfigurationError(f"The handler {self.name} {problem}") from None


def _simplified(annotation: Any) -> Any:
    """`X | None` as `X`, and `List[X]` as `list[X]`."""
    arguments = [argument for argument in get_args(annotation) if argument is not type(None)]
    if get_origin(annotation) in _UNIONS and len(arguments) == 1:
        return _simplified(arguments[0])
    return (
        types.GenericAlias(list, tuple(arguments)) if get_origin(annotation) is list else annotation
    )


def _events_in(annotation: Any) -> list[EventType]:
    """The event types of `A`, `A | B` or a list of either; none if it names anything else."""
    if get_origin(annotation) is list and get_args(annotation):
        annotation = get_args(annotation)[0]
    is_union = get_origin(annotation) in _UNIONS
    found = [event_type_of(cls) for cls in (get_args(annotation) if is_union else [annotation])]
    return [event for event in found if event] if all(found) else []
