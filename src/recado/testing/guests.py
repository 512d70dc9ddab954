"""A test's own connection, as the kit uses it: to query, to make savepoints, and to lend."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

from recado.core.database import Database
from recado.core.extras import load
from recado.errors import ConfigurationError
from recado.handles.rules import Guard
from recado.messaging.handle import SUPPORTED, Handle, handle_for

T = TypeVar("T")


class Guest(ABC):
    def __init__(self, db: Any, kind: type[Handle], database: Database) -> None:
        self.db = db
        self.kind = kind
        self.blocking = kind.blocking
        self.database = database
        self.dialect = database.dialect

    @abstractmethod
    async def query(self, sql: str, parameters: Any = None) -> list[Any]:
        """Only SQLite's statements have parameters. Call it, and `savepoint`, within `run`."""

    @abstractmethod
    def savepoint(self) -> AbstractAsyncContextManager[object]: ...

    @property
    def driver(self) -> Any:
        return self.db

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await work

    def can_lend(self, kind: type[Handle]) -> bool:
        return kind in (self.kind, handle_for(self.driver.__class__))

    def lend(self, kind: type[Handle], annotation: Any, guard: Guard) -> Any:
        return Lent(self.driver, guard, blocking=kind.blocking)

    # An ORM has more to do around a drain, and around a handler's commit.

    async def before(self) -> None:  # noqa: B027
        pass

    async def after(self) -> None:  # noqa: B027
        pass

    def flush_lent(self) -> None:  # noqa: B027
        pass

    def commit_lent(self) -> None:  # noqa: B027
        pass


class Lent:
    """The test's connection, which a handler can no more commit than a worker's."""

    def __init__(self, connection: Any, guard: Guard, *, blocking: bool) -> None:
        vars(self).update(_target=connection, _guard=guard, _blocking=blocking)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __enter__(self) -> "Lent":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.rollback()

    def execute(self, statement: Any, *args: Any, **options: Any) -> Any:
        if isinstance(sql := getattr(statement, "text", statement), str):
            self._guard.inspect(sql)
        return self._target.execute(statement, *args, **options)

    def commit(self) -> Any:
        return None if self._blocking else _nothing()

    def rollback(self) -> Any:
        self._guard.rolled_back()
        return self.commit()


class _Sqlite3(Guest):
    async def query(self, sql: str, parameters: Any = None) -> list[Any]:
        cursor = self.db.cursor()
        cursor.row_factory = None
        return list(cursor.execute(sql, parameters or ()))

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        self.db.execute("SAVEPOINT recado")
        try:
            yield
        except BaseException:
            self.db.execute("ROLLBACK TO recado")
            raise
        finally:
            self.db.execute("RELEASE recado")


class _Psycopg(Guest):
    async def query(self, sql: str, parameters: Any = None) -> list[Any]:
        cursor = self.db.cursor(row_factory=load("psycopg.rows:tuple_row"))
        await _result(cursor.execute(sql, prepare=False))
        return list(await _result(cursor.fetchall())) if cursor.description else []

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        if self.blocking:
            with self.db.transaction():
                yield
        else:
            async with self.db.transaction():
                yield


class _Asyncpg(Guest):
    async def query(self, sql: str, parameters: Any = None) -> list[Any]:
        return [tuple(row) for row in await self.db.fetch(sql)]

    def savepoint(self) -> Any:
        return self.db.transaction()


class _Django(Guest):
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
        with load("django.db.transaction:atomic")(using=self.db.alias):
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
        connections = load("django.db:connections")
        self._callbacks_before = {c: len(c.run_on_commit) for c in connections.all()}
        for connection in self._callbacks_before:
            connection.inc_thread_sharing()

        def share() -> None:
            for connection in self._callbacks_before:
                connections[connection.alias] = connection

        # The async ORM's usual thread has connections of its own, outside the test's transaction.
        bridge = load("asgiref.sync:SyncToAsync")
        self._usual_thread = bridge.single_thread_executor
        bridge.single_thread_executor = ThreadPoolExecutor(1, initializer=share)

    async def after(self) -> None:
        bridge = load("asgiref.sync:SyncToAsync")
        bridge.single_thread_executor.shutdown()
        bridge.single_thread_executor = self._usual_thread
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


def guest_for(db: Any, database: Database) -> Guest:
    kind = handle_for(db.__class__)
    if kind is None:
        raise ConfigurationError(f"The kit needs {SUPPORTED}, not a {type(db).__name__}.")
    guests = {"sqlite3": _Sqlite3, "psycopg": _Psycopg, "asyncpg": _Asyncpg, "django": _Django}
    driver = kind.__module__.rpartition(".")[2]
    guest: Any = guests.get(driver) or load("recado.testing.sqlalchemy:SqlAlchemyGuest")
    return guest(db, kind, database)  # type: ignore[no-any-return]


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _nothing() -> None:
    pass
