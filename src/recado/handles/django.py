"""Django's connection."""

import logging
from collections.abc import Callable
from typing import Any, Self

from django.db import connections, transaction

from recado.core.database import Database, Dialect
from recado.errors import TransactionError
from recado.handles.rules import Guard, no_transaction, require_dialect
from recado.messaging.handle import Handle, wrong_database

log = logging.getLogger("recado")


class DjangoHandle(Handle):
    """For one delivery it is the thread's connection, so the ORM writes in its transaction."""

    blocking = True
    dialects = ("postgresql", "sqlite")

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._first_driver = connection.connection
        self._guard = Guard()
        self._atomic: transaction.Atomic | None = None
        self._displaced: Any = None
        connection.execute_wrappers.append(self._inspect)

    @classmethod
    async def join(cls, db: Any, dialect: Dialect, statement: str, value: str) -> None:
        require_dialect(db.vendor, dialect)
        if db.get_autocommit():
            raise no_transaction("transaction.atomic()")
        with db.cursor() as cursor:
            cursor.execute(statement.format("%s"), [value])

    @classmethod
    async def open(cls, database: Database, *, pooled: bool) -> Self:
        if connections[database.django_alias or "default"].vendor != database.dialect:
            raise wrong_database()
        connection = connections.create_connection(database.django_alias or "default")
        options = {k: v for k, v in connection.settings_dict["OPTIONS"].items() if k != "pool"}
        connection.settings_dict = {
            **connection.settings_dict,
            "OPTIONS": options,
            "AUTOCOMMIT": True,
        }
        connection.inc_thread_sharing()
        connection.ensure_connection()
        return cls(connection)

    @property
    def driver(self) -> Any:
        return self._connection.connection

    @property
    def broken(self) -> bool:
        return False  # rolling back must come first, to restore the thread's own connection

    async def begin(self) -> None:
        alias = self._connection.alias
        self._guard.spoilt = None
        if connections[alias].in_atomic_block:
            raise already_atomic()
        self._displaced, connections[alias] = connections[alias], self._connection
        atomic = transaction.atomic(using=alias)
        atomic.__enter__()
        self._atomic = atomic

    def lend(self, annotation: Any) -> Any:
        return self._connection

    async def execute(self, statement: str) -> int:
        with self._connection.cursor() as cursor:
            cursor.execute(statement)
            return int(cursor.rowcount)

    async def commit(self, last: str, value: str = "", *, chain: bool = False) -> None:
        if self._connection.needs_rollback:
            self._guard.rolled_back()
        self._guard.before_commit()
        await self.execute(last.format(f"'{value}'"))
        committed: list[bool] = []
        if callbacks := self._connection.run_on_commit:
            callbacks.insert(0, (set(), lambda: committed.append(True), False))
        try:
            self._leave()
        except Exception:
            if not committed:
                raise
            log.exception("An on_commit callback failed; its message is done.")

    async def rollback(self) -> None:
        if self._atomic is not None:
            self._connection.needs_rollback = True
        self._leave()
        # When a rollback fails, Django connects again, which would hide the loss.
        if self.driver is not self._first_driver or not self._connection.is_usable():
            raise ConnectionError("Django's connection was lost.")

    async def close(self) -> None:
        self._connection.needs_rollback = True
        try:
            self._leave()
        finally:
            self._connection.close()

    def _leave(self) -> None:
        atomic, self._atomic = self._atomic, None
        try:
            if atomic is not None:
                atomic.__exit__(None, None, None)
        finally:
            if self._displaced is not None:
                connections[self._connection.alias], self._displaced = self._displaced, None

    def _inspect(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        if isinstance(sql, str):
            self._guard.inspect(sql)
        return execute(sql, *rest)


def already_atomic() -> TransactionError:
    return TransactionError(
        "transaction.atomic() is open around the delivery's transaction, on another connection. "
        "Remove it from the hook or handler; to configure the transaction, use message.set_local()."
    )
