"""recado's tables, made by `manage.py migrate` on Django's own connection."""

from typing import Any

from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation

from recado.stores.postgres.schema import script
from recado.stores.shared.schema import between
from recado.stores.sqlite.schema import statements


class InstallSchema(Operation):
    """One version of the schema, unless `bus.migrate()` has installed it already."""

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Install version {self.version} of recado's tables"

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: Any,
        to_state: Any,
    ) -> None:
        _install(schema_editor, self.version - 1, self.version)

    def database_backwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: Any,
        to_state: Any,
    ) -> None:
        pass  # the tables hold unfinished work, and other services may share them


def install_without_migrations(using: str, **signal: Any) -> None:
    """For test databases made with migrations switched off."""
    if "plan" in signal and MigrationLoader.migrations_module("recado")[0] is None:
        with connections[using].schema_editor() as editor:
            _install(editor, 0, None)


def has_tables(connection: BaseDatabaseWrapper) -> bool:
    if connection.vendor != "postgresql":
        return "recado_migrations" in connection.introspection.table_names()
    with connection.cursor() as cursor:
        cursor.execute("SELECT to_regclass('recado.migrations') IS NOT NULL")
        return bool(cursor.fetchone()[0])


def _install(editor: BaseDatabaseSchemaEditor, start: int, end: int | None) -> None:
    # Also where there is no bus yet: Django would not run the migration again for a later one.
    connection = editor.connection
    if not router.allow_migrate(connection.alias, "recado"):
        return
    if connection.vendor == "postgresql":
        for migration in between("postgresql", start, end):
            editor.execute(script(migration).rstrip(), None)  # it looks before it acts
    elif connection.vendor == "sqlite":
        installed = 0 if editor.collect_sql else _sqlite_version(connection)
        for migration in between("sqlite", start, end):
            for statement in statements(migration) if migration.version > installed else ():
                editor.execute(statement.strip(), None)


def _sqlite_version(connection: BaseDatabaseWrapper) -> int:
    if not has_tables(connection):
        return 0
    with connection.cursor() as cursor:
        cursor.execute("SELECT max(version) FROM recado_migrations")
        return int(cursor.fetchone()[0])
