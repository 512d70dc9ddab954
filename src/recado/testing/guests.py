"""A test's own connection, as the kit uses it: to query, to make savepoints, and to lend."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

from recado.core.coroutines import result_of
from recado.core.database import Database
from recado.core.extras import load
from recado.errors import ConfigurationError
from recado.handles.rules import Guard
from recado.messaging.handle import SUPPORTED, Handle, handle_for
from recado.testing.lent import Lent

T = TypeVar("T")

_GUESTS = {
    "sqlite3": "guests:_Sqlite3",
    "psycopg": "guests:_Psycopg",
    "asyncpg": "guests:_Asyncpg",
    "sqlalchemy": "sqlalchemy:SqlAlchemyGuest",
    "sqlalchemy_asyncio": "sqlalchemy:SqlAlchemyGuest",
    "django": "django:DjangoGuest",
}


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
        await result_of(cursor.execute(sql, prepare=False))
        return list(await result_of(cursor.fetchall())) if cursor.description else []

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


def guest_for(db: Any, database: Database) -> Guest:
    kind = handle_for(db.__class__)
    if kind is None:
        raise ConfigurationError(f"The kit needs {SUPPORTED}, not a {type(db).__name__}.")
    found = getattr(db, "vendor", None) or kind.dialects
    if database.dialect not in found:
        raise ConfigurationError(
            f"The bus is on {database.dialect}, but this {type(db).__name__} is not."
        )
    guest: Guest = load(f"recado.testing.{_GUESTS[kind.__module__.rpartition('.')[2]]}")(
        db, kind, database
    )
    return guest
