"""Migrations on PostgreSQL."""

from typing import TYPE_CHECKING

from recado.errors import SchemaError
from recado.stores.postgres.transactions import LOCK_SPACE
from recado.stores.shared.schema import Migration, Schema

if TYPE_CHECKING:
    from recado.stores.postgres.dialect import PostgresDialect


def script(migration: Migration) -> str:
    """One statement, so that it is atomic and repeatable in whatever tool runs it."""
    return f"""\
DO $migration$ BEGIN
PERFORM pg_advisory_xact_lock({LOCK_SPACE}, 0);
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'recado') THEN
    CREATE SCHEMA recado;
END IF;
IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'recado' AND tablename = 'migrations') THEN
    CREATE TABLE recado.migrations (version int PRIMARY KEY, oldest_reader int NOT NULL);
END IF;
IF EXISTS (SELECT FROM recado.migrations WHERE version = {migration.version}) THEN
    RETURN;
END IF;
IF (SELECT coalesce(max(version), 0) FROM recado.migrations) <> {migration.version - 1} THEN
    RAISE 'apply the migrations of recado before version {migration.version} first';
END IF;

{migration.sql}END $migration$;
"""


class PostgresSchema(Schema):
    dialect = "postgresql"
    _sql: "PostgresDialect"

    async def _exists(self) -> bool:
        [(encoding,)] = await self._sql.read("SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise SchemaError(f"This database's encoding is {encoding}. recado needs UTF8.")
        return bool(
            await self._sql.read(
                "SELECT 1 FROM pg_tables WHERE schemaname = 'recado' AND tablename = 'migrations'"
            )
        )

    async def _apply(self, migration: Migration) -> None:
        async with self._sql.transaction():
            await self._sql.script(script(migration))
