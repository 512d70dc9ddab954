"""recado's own connections to SQLite. They block, and wait for the write lock without limit."""

import os
import re
import sqlite3
import time
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from recado.errors import DatabaseUnavailable, SchemaError
from recado.stores.shared.sql import Lock, Sql, Statement
from recado.stores.sqlite.locking import Courtesy, is_busy

_RETRY_LOCK_AFTER = 0.008  # past this, SQLite's own waits grow long enough to miss every gap


class SqliteSql(Sql):
    Error = sqlite3.Error

    def __init__(self, path: str, courtesy: Courtesy, *, create: bool) -> None:
        if not create and not os.path.exists(path):
            raise SchemaError(f"There is no database at {path}. Run `recado migrate` to create it.")
        self._courtesy = courtesy
        self._severed = False
        try:
            self._connection = sqlite3.connect(
                f"{Path(path).as_uri()}?mode={'rwc' if create else 'rw'}",
                uri=True,
                timeout=_RETRY_LOCK_AFTER,
                isolation_level=None,
                check_same_thread=False,
            )
            self.execute("SELECT 1 FROM sqlite_master LIMIT 1")
        except sqlite3.Error as error:
            raise DatabaseUnavailable(f"Cannot open {path}: {error}") from None

    def execute(self, sql: str, parameters: Any = ()) -> list[Any]:
        """Run SQLite's own SQL, as it is."""
        while not self._severed:
            try:
                return self._connection.execute(sql, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if not is_busy(error):
                    raise
                time.sleep(0.001)  # some locks fail at once, without SQLite's wait
        raise DatabaseUnavailable("The worker has stopped.")

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, rows)

    async def atomically(self, *statements: Statement) -> list[Any]:
        async with self.transaction():
            return [row for sql, values in statements for row in await self.read(sql, **values)]

    async def read(self, sql: str, **parameters: Any) -> list[Any]:
        values = {
            name: msgspec.json.encode(value).decode() if isinstance(value, list) else value
            for name, value in parameters.items()
        }
        return self.execute(_translate(sql), values | {"now": now()})

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        if self._connection.in_transaction:
            yield
            return
        started = time.monotonic()
        self.execute("BEGIN IMMEDIATE")
        if pause := self._courtesy.owed():
            self._connection.rollback()
            time.sleep(pause)
            self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            self._connection.rollback()
            self._courtesy.used(time.monotonic() - started)

    def lock(self, name: Lock) -> list[Statement]:
        return []  # the write lock covers it

    def stop_claims(self) -> list[Statement]:
        return []

    def remove(self, owner: int, ids: Collection[int]) -> Statement:
        sql = "DELETE FROM recado.inbox WHERE id IN :ids AND owner = :owner"
        return sql, {"ids": list(ids), "owner": owner}

    def advance(self, subscription: int, lanes: Collection[int]) -> Statement:
        sql = """
            UPDATE recado.inbox SET ready_at = :now
            WHERE ready_at IS NULL AND owner IS NULL AND NOT dead AND id IN (
                SELECT (SELECT id FROM recado.inbox INDEXED BY recado_inbox_lanes
                        WHERE lane = given.value AND subscription = :subscription
                        ORDER BY id LIMIT 1)
                FROM json_each(:lanes) given)"""
        return sql, {"subscription": subscription, "lanes": list(lanes)}

    def sever(self) -> None:
        self._severed = True

    async def close(self) -> None:
        self._connection.close()


def now() -> float:
    """The clock as SQLite reads it, in whole milliseconds, so that it agrees with `publish`."""
    return time.time_ns() // 1_000_000 / 1000


@lru_cache(maxsize=256)
def _translate(sql: str) -> str:
    sql = re.sub(r"recado\.matches\((.+?), ([\w.:]+)\)", r"(\1 GLOB \2)", sql)
    sql = re.sub(r"\bIN (:\w+)", r"IN (SELECT value FROM json_each(\1))", sql)
    return sql.replace("recado.", "recado_")
