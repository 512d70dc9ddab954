"""Replaying and discarding on Django's own connection.

A connection of recado's would wait for ever behind a request's transaction on SQLite, and could
not see a test's.
"""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal

from django.db import connections, transaction

from recado.core.coroutines import drive
from recado.core.extras import load
from recado.integrations.django.buses import bus_for
from recado.stores.shared.dead_letters import DeadLetters, Selection
from recado.stores.shared.sql import Sql
from recado.stores.sqlite.dialect import SqliteDialect

Decision = Literal["replay", "discard"]

_AT_ONCE = 5_000  # workers wait for the lock that each step holds


def decide(decision: Decision, alias: str, ids: Sequence[int]) -> int:
    """Returns how many of the letters were still there."""
    ids, count = sorted(ids), 0
    for start in range(0, len(ids), _AT_ONCE):
        selection = Selection(ids=ids[start : start + _AT_ONCE], service=bus_for(alias).service)
        with _transaction(alias) as sql:
            count += drive(getattr(DeadLetters(sql), decision)(selection))
    return count


@contextmanager
def _transaction(alias: str) -> Iterator[Sql]:
    connection = connections[alias]
    outermost = connection.get_autocommit()
    with transaction.atomic(using=alias), connection.wrap_database_errors:
        if connection.vendor == "sqlite":
            yield _JoinedSqlite(connection.connection)
        else:
            joined = load("recado.integrations.django.postgres:JoinedPostgres")
            yield joined(connection.connection, outermost=outermost)


class _JoinedSqlite(SqliteDialect):
    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def execute(self, sql: str, parameters: Any = ()) -> list[Any]:
        return list(self._driver.execute(sql, parameters))

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._driver.executemany(sql, rows)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        # Takes the write lock. After a read, SQLite would refuse it rather than wait.
        self.execute("DELETE FROM recado_inbox WHERE FALSE")
        yield
