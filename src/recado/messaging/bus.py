"""`recado.Bus`: one service's way to publish and to handle messages."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from recado.core import settings
from recado.core.coroutines import drive
from recado.core.database import locate
from recado.core.settings import Duration
from recado.errors import ConfigurationError
from recado.messaging.handler import Handler
from recado.messaging.outbox import MAX_BYTES_PER_CALL, Outbox
from recado.messaging.store import Store, store_for
from recado.messaging.subscription import (
    OnDead,
    Options,
    Redelivery,
    Route,
    Start,
    Subscription,
    as_list,
    check_name,
)
from recado.messaging.topics import check_topic

if TYPE_CHECKING:
    from recado.messaging.running import Running

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT_REDELIVERY = Redelivery()


class Bus:
    """Creating one opens no connection and starts no thread.

    Args:
        database: A URL, a SQLAlchemy engine or Django's `connection`.
        service: This service's name: the source of its messages and the owner of its subscriptions.
        lease: How long a worker may be silent before others take over its messages.
        retention: How long finished messages are kept.
        max_connections: The most that a worker process opens, recado's own included.
        max_message_size: In bytes of JSON, payload and headers together.
        listen_url: A direct URL for wake-ups, when `database` goes through PgBouncer.
    """

    def __init__(
        self,
        database: Any,
        *,
        service: str,
        lease: Duration = 30.0,
        retention: Duration = timedelta(days=7),
        max_connections: int = 20,
        max_message_size: int = 2**20,
        listen_url: str | None = None,
    ) -> None:
        self.service = check_name("service", service)
        self._database = locate(database)
        self._listen_at = self._database if listen_url is None else locate(listen_url)
        if self._listen_at.dialect != self._database.dialect:
            raise ConfigurationError("listen_url must lead to the same PostgreSQL database.")
        self._lease = settings.seconds("lease", lease)
        self._retention = settings.seconds("retention", retention)
        self._max_connections = settings.count("max_connections", max_connections, least=4)
        self._max_message_size = settings.count(
            "max_message_size", max_message_size, most=MAX_BYTES_PER_CALL
        )
        self._subscriptions: dict[str, Subscription] = {}

    def __repr__(self) -> str:
        return f"<Bus {self.service!r} on {self._database.location}>"

    @cached_property
    def _store(self) -> Store:
        return store_for(self._database)

    @cached_property
    def _outbox(self) -> Outbox:
        return Outbox(self._store, self.service, self._max_message_size)

    def migrate(self) -> None:
        """Create or upgrade recado's tables. Safe to repeat, and from many processes at once."""
        session = drive(self._store.connect("recado migrate", blocking=True, create=True))
        try:
            drive(session.schema.migrate())
        finally:
            drive(session.close())

    def publish(
        self,
        db: Any,
        *events: object,
        delay: Duration | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Add events to `db`'s open transaction, in one statement. Returns the messages' ids."""
        return drive(self._outbox.publish(db, events, delay, headers, True))

    async def apublish(
        self,
        db: Any,
        *events: object,
        delay: Duration | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> list[str]:
        """`publish`, for an async handle."""
        return await self._outbox.publish(db, events, delay, headers, False)

    def subscribe(
        self,
        name: str,
        *,
        topics: str | Sequence[str] | None = None,
        redeliver: Redelivery = _DEFAULT_REDELIVERY,
        timeout: Duration | None = 300.0,
        batch: int | None = None,
        concurrency: int | None = None,
        serial: bool | None = None,
        on_dead: OnDead | None = None,
        formerly: str | Sequence[str] | None = None,
        start: Start | None = None,
    ) -> Callable[[F], F]:
        """Decorate a handler, which says what it needs by its annotations.

        Handlers that share a `name` share the settings from `concurrency` on; give each once.

        Args:
            name: The subscription. Each gets its own copy of a message.
            topics: Patterns such as "orders.*", for a handler that takes the raw `Message`.
            redeliver: How often a failing message is tried, and how long it waits.
            timeout: An attempt's time limit; None for none.
            batch: The most messages in a `list[Event]`: 500.
            concurrency: Handlers running at once, per process: 8.
            serial: Handle all messages one at a time and in order, whatever their keys.
            on_dead: Whether a dead letter's key waits with it ("hold") or goes on ("skip").
            formerly: The subscription's earlier name, whose progress it keeps.
            start: Where a new subscription begins: "oldest", "now" or a time.
        """
        if callable(name):
            raise ConfigurationError('A subscription needs a name: @bus.subscribe("kitchen").')
        if "*" in check_name("The subscription's name", name):
            raise ConfigurationError(
                f'The first argument is a name. For a pattern: subscribe("audit", topics={name!r}).'
            )
        if not isinstance(redeliver, Redelivery):
            raise ConfigurationError("redeliver must be a recado.Redelivery(attempts=...).")
        patterns = [check_topic(pattern, pattern=True) for pattern in as_list(topics)]
        limit = math.inf if timeout is None else settings.seconds("timeout", timeout)
        size = 500 if batch is None else settings.count("batch", batch, most=10_000)
        options = Options(concurrency, serial, on_dead, as_list(formerly) or None, start)

        def register(function: F) -> F:
            handler = Handler(function, patterns, self._database.dialect, self)
            if batch is not None and not handler.batch:
                raise ConfigurationError(f"With batch=, {handler.name} must take a list[Event].")
            subscription = self._subscriptions.get(name) or Subscription(name)
            subscription.add(
                Route(handler, redeliver, limit, size if handler.batch else 1), options
            )
            self._subscriptions[name] = subscription
            return function

        return register

    def running(
        self, *, only: str | Sequence[str] | None = None, grace: Duration = 30.0
    ) -> "Running":
        """A `with` or `async with` block during which this process relays and handles messages.

        On leaving it, running handlers get `grace` to finish, and the rest is handed back.
        """
        from recado.messaging.running import Running

        return Running(self, as_list(only), settings.seconds("grace", grace, allow_zero=True))

    def drain(self, *, only: str | Sequence[str] | None = None) -> None:
        """Handle messages until all are done, dead, held, delayed or postponed."""
        running = self.running(only=only)
        with running:
            running._block_until_drained()

    async def adrain(self, *, only: str | Sequence[str] | None = None) -> None:
        """`drain`, with async handlers on the caller's event loop."""
        running = self.running(only=only)
        async with running:
            await running._worker.drained()
