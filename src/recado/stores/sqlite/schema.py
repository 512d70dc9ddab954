"""Migrations on SQLite."""

import sqlite3
from collections.abc import Iterator

from recado.stores.shared.schema import Migration, Schema
from recado.stores.sqlite.dialect import SqliteDialect


def script(migration: Migration) -> str:
    return f"PRAGMA journal_mode = WAL;\nBEGIN IMMEDIATE;\n{migration.sql}COMMIT;\n"


def statements(migration: Migration) -> Iterator[str]:
    """One by one, since executescript() would commit and let go of the lock."""
    statement = ""
    for line in migration.sql.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


class SqliteSchema(Schema):
    dialect = "sqlite"
    _sql: SqliteDialect

    async def _exists(self) -> bool:
        return bool(
            self._sql.execute("SELECT 1 FROM sqlite_master WHERE name = 'recado_migrations'")
        )

    async def _apply(self, migration: Migration) -> None:
        async with self._sql.transaction():
            if (await self._versions())[0] >= migration.version:
                return
            for statement in statements(migration):
                self._sql.execute(statement)
