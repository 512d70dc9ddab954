"""asyncpg."""

from typing import Any, Self

import asyncpg

from recado.core.database import Database, Dialect
from recado.handles.chaining import ChainingHandle
from recado.handles.rules import Guard, no_transaction, require_dialect

# asyncpg sends an option that it does not know to the server, which refuses libpq's own.
_LIBPQ_ONLY = (
    "keepalives",
    "tcp_user_timeout",
    "channel_binding",
    "gssencmode",
    "hostaddr",
    "connect_timeout",
    "fallback_application_name",
    "load_balance_hosts",
    "sslsni",
)


def connect_arguments(database: Database, *, pooled: bool) -> dict[str, Any]:
    options = {
        name: value for name, value in database.options.items() if not name.startswith(_LIBPQ_ONLY)
    }
    timeout = float(database.options.get("connect_timeout", 10)) or None
    arguments: dict[str, Any] = {"dsn": database.url(options), "timeout": timeout}
    if pooled:
        arguments["statement_cache_size"] = 0
    return arguments


def _guarded(method: Any) -> Any:
    def guarded(self: "_Connection", query: str, *args: Any, **options: Any) -> Any:
        if not args:  # COMMIT takes none
            self.guard.inspect(query)
        return method(self, query, *args, **options)

    return guarded


class _Connection(asyncpg.Connection):
    guard: Guard

    execute = _guarded(asyncpg.Connection.execute)
    fetch = _guarded(asyncpg.Connection.fetch)
    fetchrow = _guarded(asyncpg.Connection.fetchrow)
    fetchval = _guarded(asyncpg.Connection.fetchval)
    prepare = _guarded(asyncpg.Connection.prepare)


class AsyncpgHandle(ChainingHandle):
    blocking = False
    prepares = True

    def __init__(self, connection: _Connection) -> None:
        super().__init__(connection, super(_Connection, connection).execute)

    @classmethod
    async def join(cls, db: Any, dialect: Dialect, statement: str, *values: Any) -> None:
        require_dialect("postgresql", dialect)
        if not db.is_in_transaction():
            raise no_transaction("`async with db.transaction()`")
        await db.execute(statement.replace("{}", "$1"), *values)

    @classmethod
    async def open(cls, database: Database, *, pooled: bool) -> Self:
        arguments = connect_arguments(database, pooled=pooled)
        handle = cls(await asyncpg.connect(connection_class=_Connection, **arguments))
        # asyncpg allows savepoints and cursors only within a transaction that it started itself.
        # Left unfinished, this one stands for all that follow.
        await handle._connection.transaction().start()
        await handle.rollback()
        return handle

    @property
    def broken(self) -> bool:
        return bool(self._connection.is_closed())

    def _in_transaction(self) -> bool:
        return bool(self._connection.is_in_transaction())

    async def execute(self, statement: str) -> int:
        count = (await self._send(statement)).rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def close(self) -> None:
        self._connection.terminate()
