"""Each database handle behind one interface, used the way its own documentation says.

Every method is a coroutine, so that a test is written once. On a blocking handle none of them
suspends, and the test runs with no event loop.
"""

import asyncio
import inspect
import sqlite3
from contextlib import asynccontextmanager, closing
from functools import partial

import asyncpg
import django
import psycopg
import pytest
import sqlalchemy
from django.conf import settings
from django.db import connection, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import recado
from tests.shop import Ping, Shop, write

if not settings.configured:
    settings.configure(DATABASES={"default": {}})
    django.setup()


async def settled(value):
    return await value if inspect.isawaitable(value) else value


class Kit(Shop):
    blocking = True

    def run(self, coroutine):
        if not self.blocking:
            return asyncio.run(coroutine)
        try:
            coroutine.send(None)
        except StopIteration as stop:
            return stop.value
        raise AssertionError("a blocking handle suspended")

    @asynccontextmanager
    async def begin(self):
        """A new handle in a transaction, which commits unless the block raises."""
        async with self.open() as db, self.within(self.atomic(db)):
            yield db

    def savepoint(self, db):
        return self.within(self.atomic(db))

    async def execute(self, db, sql):
        """The first value of the result, if there is one."""
        cursor = await settled(db.execute(sql))
        return (await settled(cursor.fetchone()))[0] if cursor.description else None

    async def write(self, db, n):
        await self.execute(db, write(n))

    async def commit(self, db):
        await settled(db.commit())

    async def rollback(self, db):
        await settled(db.rollback())

    async def send(self, db, *events, **options):
        publish = self.bus.publish if self.blocking else self.bus.apublish
        return await settled(publish(db, *events, **options))

    async def drain(self):
        await settled(self.bus.drain() if self.blocking else self.bus.adrain())

    @asynccontextmanager
    async def within(self, manager):
        if self.blocking:
            with manager as value:
                yield value
        else:
            async with manager as value:
                yield value

    async def block(self, function, *arguments, **options):
        """Call what blocks, without stopping the event loop if there is one."""
        call = partial(function, *arguments, **options)
        return call() if self.blocking else await asyncio.to_thread(call)

    def handler(self, takes=Ping, *, db=True, name="kitchen", **options):
        """Subscribe a coroutine of (event, message, db), as the `def` or `async def` that fits."""
        about = list[recado.Message] if takes == list[Ping] else recado.Message
        annotations = {"event": takes, "message": about} | ({"db": self.handle} if db else {})

        def subscribe(body):
            async def awaited(event, message, db=None):
                await body(event, message, db)

            def blocking(event, message, db=None):
                self.run(body(event, message, db))

            function = blocking if self.blocking else awaited
            function.__annotations__ = annotations
            self.bus.subscribe(name, **options)(function)

        return subscribe

    def close(self):
        pass


class Sqlite3(Kit):
    handle = sqlite3.Connection

    def open(self, autocommit=False):
        db = sqlite3.connect(self.path, isolation_level=None if autocommit else "")
        return self.within(closing(db))

    def atomic(self, db):
        return db

    @asynccontextmanager
    async def savepoint(self, db):
        db.execute("SAVEPOINT part")
        try:
            yield
        except Exception:
            db.execute("ROLLBACK TO part")
            raise
        finally:
            db.execute("RELEASE part")


class Psycopg(Kit):
    handle = psycopg.Connection

    @asynccontextmanager
    async def open(self, autocommit=False):
        db = await settled(self.handle.connect(self.url, autocommit=autocommit))
        try:
            yield db
        finally:
            await settled(db.close())

    def atomic(self, db):
        return db.transaction()


class AsyncPsycopg(Psycopg):
    handle = psycopg.AsyncConnection
    blocking = False


class Asyncpg(Kit):
    handle = asyncpg.Connection
    blocking = False

    @asynccontextmanager
    async def open(self, autocommit=True):
        db = await asyncpg.connect(self.url)
        try:
            yield db
        finally:
            await db.close()

    def atomic(self, db):
        return db.transaction()

    async def execute(self, db, sql):
        return await db.fetchval(sql)

    async def commit(self, db):
        await db.execute("COMMIT")

    async def rollback(self, db):
        await db.execute("ROLLBACK")


class SqlAlchemy(Kit):
    def __init__(self, handle, driver, url):
        self.handle = handle
        self.blocking = handle in (Session, sqlalchemy.Connection)
        self.engine_url = url.replace("://", f"+{driver}://", 1)
        super().__init__(url)

    def new_bus(self, service="shop", **settings):
        return recado.Bus(self.engine_url, service=service, **settings)

    def engine(self, **options):
        create = sqlalchemy.create_engine if self.blocking else create_async_engine
        return create(self.engine_url, poolclass=sqlalchemy.NullPool, **options)

    def open(self, autocommit=False):
        engine = self.engine(isolation_level="AUTOCOMMIT" if autocommit else None)
        orm = self.handle in (Session, AsyncSession)
        return self.within(self.handle(engine) if orm else engine.connect())

    def atomic(self, db):
        return db.begin()

    def savepoint(self, db):
        return self.within(db.begin_nested())

    async def execute(self, db, sql):
        result = await settled(db.execute(sqlalchemy.text(sql)))
        return result.scalar() if result.returns_rows else None


class Django(Kit):
    handle = BaseDatabaseWrapper

    def __init__(self, url):
        if url.startswith("sqlite"):
            database = {"ENGINE": "sqlite3", "NAME": url.removeprefix("sqlite:///")}
        else:
            parts = conninfo_to_dict(url)
            database = {"ENGINE": "postgresql", "NAME": parts.pop("dbname"), "OPTIONS": parts}
        database["ENGINE"] = f"django.db.backends.{database['ENGINE']}"
        connections.settings.update(connections.configure_settings({"default": database}))
        connections["default"] = connections.create_connection("default")
        super().__init__(url)

    def new_bus(self, service="shop", **settings):
        return recado.Bus(connection, service=service, **settings)

    @asynccontextmanager
    async def open(self, autocommit=True):
        yield connection

    def atomic(self, db):
        return transaction.atomic()

    async def execute(self, db, sql):
        with db.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()[0] if cursor.description else None

    def close(self):
        connection.close()


def _sqlalchemy(store, drivers, async_drivers):
    return {
        f"{store}-{handle.__name__}-{driver}": partial(SqlAlchemy, handle, driver)
        for handles, names in (
            ((Session, sqlalchemy.Connection), drivers),
            ((AsyncSession, AsyncConnection), async_drivers),
        )
        for handle in handles
        for driver in names
    }


KITS = {
    "sqlite-sqlite3": Sqlite3,
    **_sqlalchemy("sqlite", ["pysqlite"], ["aiosqlite"]),
    "sqlite-django": Django,
    "postgres-psycopg": Psycopg,
    "postgres-async_psycopg": AsyncPsycopg,
    "postgres-asyncpg": Asyncpg,
    **_sqlalchemy("postgres", ["psycopg", "psycopg2"], ["asyncpg", "psycopg"]),
    "postgres-django": Django,
}


def only(*words):
    """Run a test on the kits whose names hold any of these words."""
    names = [name for name in KITS if any(word in name for word in words)]
    return pytest.mark.parametrize("kit", names, indirect=True)
