"""Django's own connections around a delivery: dropped when broken or old, as around a request.

The delivery's transaction has a connection of recado's. These are the ones that Django keeps for
each thread, which `atomic=False`, other databases, hooks and the async ORM use.
"""

import threading
from collections.abc import Sequence

from asgiref.sync import sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from recado.messaging.handler import Handler
from recado.messaging.hooks import Enter, Hook
from recado.messaging.resources import Resources


class Upkeep(Hook):
    """The outermost hook. While no such connection is open, it only looks."""

    def __init__(self) -> None:
        self.resources = []
        self._one = []

    def bind(self, resources: Resources, handler: Handler) -> Enter:
        manager = _OwnThread() if handler.blocking else _SharedThread()
        return lambda messages: manager


class _OwnThread(threading.local):
    """For a plain def."""

    _connections: Sequence[BaseDatabaseWrapper] = ()

    def __enter__(self) -> None:
        self._connections = self._connections or connections.all()
        _close_old(self._connections)

    def __exit__(self, *exception: object) -> None:
        _close_old(self._connections)


class _SharedThread:
    """For an async def. The async ORM runs the queries of all of them on one thread."""

    _connections: Sequence[BaseDatabaseWrapper] = ()
    _running = 0
    """Deliveries under way, of any handler."""

    async def __aenter__(self) -> None:
        self._connections = self._connections or await sync_to_async(connections.all)()
        await self._look()
        _SharedThread._running += 1

    async def __aexit__(self, *exception: object) -> None:
        _SharedThread._running -= 1
        await self._look()

    async def _look(self) -> None:
        for connection in self._connections:
            if connection.connection is None:
                continue
            if not self._running:
                await sync_to_async(_close_old)([connection])
            elif connection.errors_occurred:
                # Not for its age: another handler may be half way through aiterator().
                await sync_to_async(_close_if_broken)(connection)


def _close_old(candidates: Sequence[BaseDatabaseWrapper]) -> None:
    for connection in candidates:
        if _is_ours(connection):
            connection.close_if_unusable_or_obsolete()


def _close_if_broken(connection: BaseDatabaseWrapper) -> None:
    if _is_ours(connection):
        connection.errors_occurred = False
        if not connection.is_usable():
            connection.close()


def _is_ours(connection: BaseDatabaseWrapper) -> bool:
    # One that is shared between threads is a test's, and holds its transaction.
    return connection.connection is not None and not connection.allow_thread_sharing
