"""A test's Django connection."""

import logging
from collections.abc import AsyncIterator, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync
from django.db import connections, transaction

from recado.handles.django import already_atomic
from recado.handles.rules import Guard
from recado.messaging.handle import Handle
from recado.testing.guests import Guest

T = TypeVar("T")


class DjangoGuest(Guest):
    _callbacks_before: Mapping[Any, int] = {}
    """During a drain: each of the test's connections, and how many `on_commit` callbacks it had."""
    _depth = 0

    @property
    def driver(self) -> Any:
        return self.db.connection

    async def query(self, sql: str, parameters: Any = None) -> list[Any]:
        self.db.cursor().close()  # connects, or refuses a database that the test has not declared
        # Underneath Django, which rewrites placeholders, and counts queries for assertNumQueries.
        cursor = self.driver.cursor()
        cursor.execute(*((sql, parameters) if parameters else (sql,)))
        return list(cursor.fetchall()) if cursor.description else []

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        def inspect(execute: Any, sql: Any, *rest: Any) -> Any:
            self._guard.inspect(str(sql))
            return execute(sql, *rest)

        if len(self.db.atomic_blocks) > self._blocks_before:
            raise already_atomic()
        self._guard = Guard()  # until a handler's own is lent
        with transaction.atomic(using=self.db.alias), self.db.execute_wrapper(inspect):
            yield
        self._run_callbacks()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._depth:
            self._run_callbacks()  # those of a handler with no transaction
        self._depth += 1
        try:
            return await work
        finally:
            self._depth -= 1

    async def before(self) -> None:
        self._blocks_before = len(self.db.atomic_blocks)
        self._callbacks_before = {c: len(c.run_on_commit) for c in connections.all()}
        for connection in self._callbacks_before:
            connection.inc_thread_sharing()

        def share() -> None:
            for connection in self._callbacks_before:
                connections[connection.alias] = connection

        # The async ORM's usual thread has connections of its own, outside the test's transaction.
        self._usual_thread = SyncToAsync.single_thread_executor
        SyncToAsync.single_thread_executor = ThreadPoolExecutor(1, initializer=share)

    async def after(self) -> None:
        SyncToAsync.single_thread_executor.shutdown()
        SyncToAsync.single_thread_executor = self._usual_thread
        for connection in self._callbacks_before:
            connection.dec_thread_sharing()
        self._callbacks_before = {}

    def lend(self, kind: type[Handle], annotation: Any, guard: Guard) -> Any:
        self._guard = guard
        return self.db if kind is self.kind else super().lend(kind, annotation, guard)

    def flush_lent(self) -> None:
        if self.db.needs_rollback:
            self._guard.rolled_back()

    def _run_callbacks(self) -> None:
        """The test's own transaction never commits, so Django would never run them."""
        for connection, earlier in self._callbacks_before.items():
            while len(connection.run_on_commit) > earlier:
                _, callback, robust = connection.run_on_commit.pop(earlier)
                try:
                    callback()
                except Exception:
                    if not robust:
                        del connection.run_on_commit[earlier:]
                        raise
                    logging.getLogger("recado").exception("An on_commit callback failed.")
