"""Migrations on SQLite."""

import sqlite3

from recado.stores.shared.schema import Migration, Schema
from recado.stores.sqlite.sql import SqliteSql


def script(migration: Migration) -> str:
    return f"PRAGMA journal_mode = WAL;\nBEGIN IMMEDIATE;\n{migration.sql}COMMIT;\n"


class SqliteSchema(Schema):
    dialect = "sqlite"
    _sql: SqliteSql

    async def _exists(self) -> bool:
        return bool(
            self._sql.execute("SELECT 1 FROM sqlite_master WHERE name = 'recado_migrations'")
        )

    async def _apply(self, migration: Migration) -> None:
        # Without it, workers' reading would block the application's commits.
        self._sql.execute("PRAGMA journal_mode = WAL")
        async with self._sql.transaction():
            if (await self._versions())[0] >= migration.version:
                return
            # Statement by statement, since executescript() would commit and let go of the lock.
            statement = ""
            for line in migration.sql.splitlines(keepends=True):
                statement += line
                if sqlite3.complete_statement(statement):
                    self._sql.execute(statement)
                    statement = ""
