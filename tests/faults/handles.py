"""Each kind of database handle by name, and how to run one statement on it."""

import re
from importlib import import_module
from urllib.parse import unquote, urlsplit

_TYPES = {
    "sqlite3": ("sqlite3", "Connection"),
    "psycopg": ("psycopg", "Connection"),
    "async-psycopg": ("psycopg", "AsyncConnection"),
    "asyncpg": ("asyncpg", "Connection"),
    "session": ("sqlalchemy.orm", "Session"),
    "connection": ("sqlalchemy", "Connection"),
    "async-session": ("sqlalchemy.ext.asyncio", "AsyncSession"),
    "async-connection": ("sqlalchemy.ext.asyncio", "AsyncConnection"),
    "django": ("django.db.backends.base.base", "BaseDatabaseWrapper"),
}
POSTGRES_HANDLES = [name for name in _TYPES if name != "sqlite3"]


def handle_type(name):
    module, attribute = _TYPES[name]
    return getattr(import_module(module), attribute)


def is_async(name):
    return name.startswith("async")


def execute(name, db, sql, /, **values):
    """Run `sql`, which has `:name` for its values. On an async handle, await the result."""
    if name == "sqlite3":
        return db.execute(sql, values)
    if name == "asyncpg":
        positional = re.sub(r":(\w+)", lambda match: f"${list(values).index(match[1]) + 1}", sql)
        return db.execute(positional, *values.values())
    if name.endswith(("session", "connection")):
        from sqlalchemy import text

        return db.execute(text(sql), values)
    sql = re.sub(r":(\w+)", r"%(\1)s", sql)
    if name == "django":
        with db.cursor() as cursor:
            return cursor.execute(sql, values)
    return db.execute(sql, values)


def configure_django(url):
    """Point Django at the PostgreSQL database at `url`, and return its connection."""
    import django
    from django.conf import settings

    parts = urlsplit(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path.lstrip("/"),
        "USER": unquote(parts.username or ""),
        "PASSWORD": unquote(parts.password or ""),
        "HOST": parts.hostname,
        "PORT": parts.port,
    }
    settings.configure(DATABASES={"default": database})
    django.setup()
    return import_module("django.db").connection
