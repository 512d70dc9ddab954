"""The kit for users' own tests: real deliveries, inside a transaction that is never committed."""

import asyncio
import functools
import inspect
import sqlite3
import threading
import traceback
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

import anyio
import psycopg
import pytest
from sqlalchemy import Connection, create_engine, text
from sqlalchemy import event as events
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

import recado
from recado.testing import AsyncKit, Kit
from tests.conformance.kits import KITS, settled
from tests.shop import Boom, Paid, Ping, Placed, Shop, attempts, collect, write

EVERY = [name for name in KITS if "django" not in name]
SOME = ["sqlite-sqlite3", "sqlite-AsyncSession-aiosqlite", "postgres-psycopg", "postgres-asyncpg"]
STORES = ["sqlite-sqlite3", "postgres-psycopg"]
ORMS = [name for name in EVERY if "Session" in name and not name.endswith("psycopg")]
tenant = ContextVar("tenant", default=None)


class Undo(Exception):
    pass


class Awaited:
    """A kit of either kind, whose methods are all awaited."""

    def __init__(self, kit):
        self._kit = kit

    def __getattr__(self, name):
        async def call(*arguments, **options):
            return await settled(getattr(self._kit, name)(*arguments, **options))

        return call


def kit_on(shop, db):
    return Awaited((Kit if shop.blocking else AsyncKit)(shop.bus, db))


@pytest.fixture
def shop(request):
    return KITS[request.param](request.getfixturevalue(f"{request.param.partition('-')[0]}_url"))


def rolled_back(handles):
    """Run a test of (shop, db, kit, ...) in a transaction, and check that it leaves nothing."""

    def decorate(body):
        async def in_a_transaction(shop, **others):
            with suppress(Undo):
                async with shop.begin() as db:
                    await body(shop, db, kit_on(shop, db), **others)
                    raise Undo

        @functools.wraps(body)
        def test(shop, **others):
            shop.run(in_a_transaction(shop, **others))
            tables = ["effects", *map(shop.table, ("outbox", "subscriptions", "schedules"))]
            assert [table for table in tables if shop.sql(f"SELECT 1 FROM {table}")] == []

        first, _, _, *rest = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first, *rest])
        return pytest.mark.parametrize("shop", handles, indirect=True)(test)

    return decorate


async def total(shop, db):
    return await shop.execute(db, "SELECT coalesce(sum(n), 0) FROM effects")


@rolled_back(EVERY)
async def test_a_chain_runs_on_the_tests_connection_and_thread(shop, db, kit):
    await shop.write(db, 1)
    threads, calls = set(threading.enumerate()), []

    @shop.handler(Placed)
    async def cook(event, message, db):
        calls.append(("cook", await total(shop, db), set(threading.enumerate()) - threads))
        await shop.write(db, 20)
        await shop.send(db, Paid(event.order), headers={"note": "50% :off"})

    @shop.handler(Paid, name="payments", db=False)
    async def charge(event, message, _):
        async with shop.within(message.transaction(shop.handle)) as db:
            calls.append(("charge", await total(shop, db), set(threading.enumerate()) - threads))
            await shop.write(db, 300)

    [id] = await shop.send(db, Placed("it's 100% :x \\"))
    assert (await kit.published(Placed), calls) == ([Placed("it's 100% :x \\")], [])

    assert [await kit.drain(twice=True), await kit.drain()] == [2, 0]

    assert calls == [("cook", 1, set())] * 2 + [("charge", 21, set())] * 2
    assert await total(shop, db) == 321
    _, paid = await kit.published()
    assert (paid.topic, paid.causation_id) == ("orders.paid", id)
    assert paid.headers == {"note": "50% :off"}


def ways_to_end_a_transaction(shop):
    """A worker puts off, refuses or survives each of these."""
    ways = {sql: lambda db, sql=sql: shop.execute(db, sql) for sql in ("COMMIT", "ROLLBACK")}
    ways |= {"commit()": shop.commit, "rollback()": shop.rollback}
    kind = shop.handle.__name__
    if shop.handle in (sqlite3.Connection, psycopg.Connection, psycopg.AsyncConnection):
        ways["a cursor's COMMIT"] = lambda db: db.cursor().execute("COMMIT")
        ways["cursor.connection"] = lambda db: db.cursor().connection.commit()
    if shop.handle is sqlite3.Connection:
        ways["executescript()"] = lambda db: db.executescript("SELECT 1")
    if hasattr(shop.handle, "exec_driver_sql"):
        ways["exec_driver_sql()"] = lambda db: db.exec_driver_sql("COMMIT")
        ways["get_transaction()"] = lambda db: db.get_transaction().commit()
    if kind.endswith("Session"):

        async def commit_underneath(db):
            await settled((await settled(db.connection())).commit())

        ways["connection().commit()"] = commit_underneath
    return ways | {"close()": lambda db: db.close()}


@pytest.mark.parametrize("shop", EVERY, indirect=True)
def test_no_handler_can_commit_or_end_the_tests_transaction(shop):
    @shop.handler()
    async def cook(event, message, db):
        await shop.write(db, 20)
        with suppress(Exception):
            await settled(ways[way](db))
        raise Boom

    async def one_test():
        async with shop.begin() as db:
            await shop.write(db, 1)
            await shop.send(db, Ping(1))
            with pytest.raises(Boom):
                await kit_on(shop, db).drain()
            assert await total(shop, db) == 1
            raise Undo

    ways, broken = ways_to_end_a_transaction(shop), {}
    for way in ways:
        try:
            shop.run(one_test())
        except Undo:
            pass
        except Exception as error:
            broken[way] = type(error).__name__
        if shop.effects():
            broken[way] = "committed"
            for table in ("effects", *map(shop.table, ("inbox", "pending", "outbox"))):
                shop.sql(f"DELETE FROM {table}")

    assert broken == {}


@rolled_back([name for name in EVERY if name != "postgres-asyncpg"])
async def test_commit_and_rollback_in_a_handler_mean_what_they_do_in_a_worker(shop, db, kit):
    @shop.handler(redeliver=attempts(3))
    async def cook(event, message, db):
        await shop.write(db, 10**message.attempt)
        await (shop.rollback if message.attempt == 2 else shop.commit)(db)
        await shop.write(db, 10**message.attempt)
        if message.attempt == 1:
            raise Boom

    await shop.write(db, 1)
    await shop.send(db, Ping(1))

    assert await kit.drain(raise_errors=False) == 1
    assert await total(shop, db) == 2_001


@rolled_back([*SOME, "postgres-Session-psycopg2"])
async def test_a_handlers_error_is_raised_with_its_traceback_and_the_test_goes_on(shop, db, kit):
    spoilt = {2}

    @shop.handler(Placed)
    async def cook(event, message, db):
        await shop.write(db, event.n)
        if event.n in spoilt:
            await shop.write(db, "NULL")

    await shop.send(db, Placed(1, 1), Placed(1, 2), Placed(1, 4))
    with pytest.raises(Exception, match=r"(?i)null") as caught:
        await kit.drain()

    assert "cook" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert await total(shop, db) == 1
    spoilt.clear()
    assert (await kit.drain(), await total(shop, db)) == (2, 7)


@rolled_back(SOME)
async def test_twice_repeats_each_message_in_order_with_one_idempotency_key(shop, db, kit):
    sent = []

    @shop.handler(Placed, db=False)
    async def mail(event, message, _):
        sent.append((event.n, message.idempotency_key("mail")))

    @shop.handler(list[Ping], name="totals")
    async def add_up(events, messages, db):
        await shop.write(db, sum(event.n for event in events))

    await shop.send(db, Placed(1, 1), Placed(1, 2), Ping(10), Ping(20))

    assert await kit.drain(twice=True) == 4
    assert ([n for n, _ in sent], len(set(sent)), await total(shop, db)) == ([1, 1, 2, 2], 2, 30)


@rolled_back(SOME)
async def test_advance_moves_delays_retries_and_postponements_to_a_dead_letter(shop, db, kit):
    calls = []

    def refund(message: recado.Message):
        calls.append(message.error)

    redeliver = recado.Redelivery(attempts=3, base=100, cap=150)

    @shop.handler(redeliver=redeliver, when_dead=refund)
    async def cook(event, message, db):
        calls.append(message.attempt)
        raise recado.RetryLater(500) if len(calls) == 1 else recado.PublishError("no flour")

    await shop.send(db, Ping(1), delay=timedelta(hours=1))
    for wait in (3600, 500, 100, 150):
        before = list(calls)
        await kit.advance(wait - 30)
        await kit.drain(raise_errors=False)
        assert calls == before
        await kit.advance(timedelta(seconds=30))
        await kit.drain(raise_errors=False)
        assert calls != before

    [letter] = await kit.dead_letters()
    assert calls == [1, 1, 2, 3, letter["error"]]
    assert (letter["attempts"], letter["payload"]) == (3, {"n": 1})


@recado.event("logins.code_issued", expires=300)
@dataclass
class Code:
    n: int


@rolled_back(STORES)
async def test_advance_expires_messages_counting_from_when_they_fell_due(shop, db, kit):
    seen = collect(shop.bus, "mail", Code)
    await shop.send(db, Code(1))
    await shop.send(db, Code(2), delay=200)

    await kit.advance(400)
    await shop.send(db, Code(3))

    assert (await kit.drain(), sorted(code.n for code in seen)) == (2, [2, 3])
    assert [(d["payload"], d["expired"]) for d in await kit.dead_letters()] == [({"n": 1}, True)]


@rolled_back(SOME)
async def test_advance_publishes_each_tick_on_the_way_once(shop, db, kit):
    shop.bus.schedule("@hourly", lambda tick: Ping(int(tick.timestamp())), name="hourly")
    seen = collect(shop.bus, "clock", Ping)

    await kit.advance(timedelta(days=1))
    assert await kit.drain() == 24
    await kit.advance(timedelta(days=1))
    await kit.drain()

    assert [event.n - seen[0].n for event in seen] == list(range(0, 48 * 3600, 3600))

    await kit.reset()
    await kit.advance(timedelta(hours=2))
    assert len(await kit.published()) == 2


class Mailer:
    pass


@rolled_back(["sqlite-sqlite3", "sqlite-AsyncSession-aiosqlite"])
async def test_provide_replaces_a_resource_and_spares_the_lifespan(shop, db, _):
    real, fake, story = Mailer(), object(), []

    async def lifespan():
        async with anyio.create_task_group():  # must be left by the task that entered it
            story.append("opened")
            yield real
        story.append("closed")

    shop.bus = shop.new_bus(lifespan=lifespan)

    @shop.bus.subscribe("mail")
    async def mail(event: Ping, mailer: Mailer):
        story.append(mailer)

    kit = kit_on(shop, db)
    await shop.send(db, Ping(1))
    await kit.drain()
    await kit.provide(Mailer, fake)
    await shop.send(db, Ping(2))
    await kit.drain()

    assert story == ["opened", real, "closed", fake]


@rolled_back(["postgres-psycopg", "postgres-asyncpg", "postgres-AsyncSession-asyncpg"])
async def test_hooks_apply_and_leave_the_test_its_own_context_and_settings(shop, db, kit):
    seen, setting = [], "SELECT current_setting('app.tenant')"

    @shop.bus.around
    def as_tenant(message: recado.Message):
        seen.append(tenant.get())
        tenant.set(message.key)
        message.set_local("app.tenant", message.key)
        yield

    @shop.handler(Placed)
    async def cook(event, message, db):
        seen.append((tenant.get(), await shop.execute(db, setting)))

    await shop.execute(db, "SET LOCAL app.tenant = 'test'")
    await shop.send(db, Placed("acme"), Placed("bolt"))
    token = tenant.set("test")
    await kit.drain()

    assert (tenant.get(), await shop.execute(db, setting)) == ("test", "test")
    tenant.reset(token)
    assert seen == [None, ("acme", "acme"), None, ("bolt", "bolt")]


@rolled_back(["postgres-psycopg", "postgres-AsyncSession-asyncpg"])
async def test_a_deferred_constraint_fails_its_handler_and_stays_deferred(shop, db, kit):
    shop.sql("CREATE TABLE notes (effect int REFERENCES effects DEFERRABLE INITIALLY DEFERRED)")

    @shop.handler(redeliver=attempts(1))
    async def cook(event, message, db):
        await shop.execute(db, f"INSERT INTO notes VALUES ({event.n})")
        if event.n != 404:
            await shop.execute(db, f"INSERT INTO effects VALUES ({event.n}, {event.n})")

    await shop.send(db, Ping(1), Ping(404), Ping(2))
    await kit.drain(raise_errors=False)

    assert await total(shop, db) == 3
    assert [letter["payload"] for letter in await kit.dead_letters()] == [{"n": 404}]


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]


@rolled_back(ORMS)
async def test_sessions_see_each_others_objects_and_the_makers_events_fire(shop, db, _):
    maker, committed = sessionmaker(), []
    events.listen(maker, "after_commit", committed.append)
    shop.bus = shop.new_bus(sessions=maker)

    @shop.bus.subscribe("kitchen")
    def cook(event: Ping, db: Session):  # a plain def, even in an async test
        db.get(Effect, 7).n += event.n

    await shop.send(db, Ping(20))
    db.add(effect := Effect(id=7, n=1))
    await kit_on(shop, db).drain(twice=True)

    assert (effect.n, len(committed)) == (21, 1)


@rolled_back(["sqlite-Session-pysqlite", "postgres-Session-psycopg"])
async def test_a_blocking_test_runs_every_handler_that_can_share_its_connection(shop, db, kit):
    seen = []

    @shop.bus.subscribe("core")
    def core(event: Ping, db: Connection):
        db.execute(text(write(1)))

    @shop.bus.subscribe("driver")
    def driver(event: Ping, db: shop.Db):
        db.execute(write(20))

    @shop.bus.subscribe("async")
    async def awaited(event: Ping):
        seen.append(await asyncio.sleep(0.001, event))

    @shop.bus.subscribe("foreign")
    async def foreign(event: Paid, db: AsyncSession): ...

    await shop.send(db, Ping(1))
    assert (await kit.drain(), await total(shop, db), seen) == (3, 21, [Ping(1)])

    await shop.send(db, Paid(1))
    with pytest.raises(recado.ConfigurationError, match=r"foreign.*cannot share"):
        await kit.drain(raise_errors=False)


@rolled_back(["sqlite-sqlite3"])
async def test_handlers_that_never_go_quiet_fail_the_test(shop, db, kit):
    @shop.handler()
    async def echo(event, message, db):
        await shop.send(db, event)

    await shop.send(db, Ping(1))
    with pytest.raises(AssertionError, match="still busy"):
        await kit.drain()


def test_a_suite_whose_code_commits_into_savepoints_still_rolls_back(database_url):
    shop = Shop(database_url)
    engine = create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))

    @shop.bus.subscribe("kitchen")
    def cook(event: Ping, db: Session):
        db.add(Effect(n=event.n))
        db.commit()

    with engine.connect() as connection:
        connection.exec_driver_sql("SELECT 1" if shop.postgres else "BEGIN")
        db = Session(connection, join_transaction_mode="create_savepoint")
        kit = Kit(shop.bus, db)
        for n, ending in [(1, db.commit), (2, db.rollback), (3, db.commit)]:
            shop.bus.publish(db, Ping(n))
            ending()
            kit.drain()
            db.commit()
        assert [effect.n for effect in db.query(Effect).order_by(Effect.id)] == [1, 3]
    engine.dispose()

    assert (shop.effects(), shop.messages()) == ([], [])


def test_an_async_test_on_a_blocking_connection(sqlite_url):
    shop, seen = Shop(sqlite_url), []

    @shop.bus.subscribe("audit")
    async def record(event: Ping):
        seen.append(await asyncio.sleep(0.001, event))

    async def test(db):
        shop.bus.publish(db, Ping(1))
        with pytest.raises(recado.ConfigurationError, match="AsyncKit"):
            Kit(shop.bus, db).drain()  # which is what the fixture gives
        await AsyncKit(shop.bus, db).drain()

    with shop.connect() as db:
        asyncio.run(test(db))

    assert seen == [Ping(1)]


def test_in_memory_sqlite_is_migrated_by_the_kit_and_reset_between_tests():
    bus = recado.Bus("sqlite://", service="shop")
    seen = collect(bus, "kitchen", Ping)

    with closing(sqlite3.connect(":memory:")) as db:
        kit = Kit(bus, db)
        with pytest.raises(recado.SchemaError, match=r"kit\.migrate"):
            kit.drain()
        kit.migrate()
        for n in (1, 2):
            bus.publish(db, Ping(n))
            bus.publish(db, Ping(-n), delay=60)
            kit.drain()
            db.commit()
            kit.reset()
            kit.advance(60)
            assert (kit.published(), kit.drain()) == ([], 0)

    assert seen == [Ping(1), Ping(2)]


def test_what_the_kit_cannot_work_with(sqlite_url, postgres_url):
    shop = Shop(sqlite_url)

    def refused(match):
        return pytest.raises(recado.ConfigurationError, match=match)

    with refused("not a Engine"):
        Kit(shop.bus, create_engine(sqlite_url))
    with refused("AsyncKit"):
        Kit(shop.bus, AsyncSession())
    with shop.connect() as db:
        with refused("@recado.event"):
            Kit(shop.bus, db).published(Mailer)
        with refused("by"):
            Kit(shop.bus, db).advance(-1)
        with refused("postgresql"):
            Kit(recado.Bus(postgres_url, service="shop"), db).drain()


SUITE = """
import os, pathlib
import psycopg, pytest, recado
from tests.shop import Boom, Ping, Placed, attempts, write
from tests.support.waiting import wait_until

@pytest.fixture
def recado_db():
    with psycopg.connect(os.environ["URL"]) as db, db.transaction(force_rollback=True):
        db.execute("SET LOCAL lock_timeout = '5s'")
        yield db

@pytest.fixture
def recado_bus():
    bus = recado.Bus(os.environ["URL"], service="shop")
    bus.schedule("@daily", Ping(0))

    @bus.subscribe("kitchen", redeliver=attempts(1))
    def cook(event: Placed, db: psycopg.Connection):
        db.execute(write(event.n))
        if event.n < 0:
            raise Boom("no flour")

    return bus

@pytest.mark.parametrize("round", range(3))
def test_side_by_side(recado_bus, recado_db, recado_kit, round):
    mine = os.getpid()
    for step in range(2):
        recado_bus.publish(recado_db, Placed("same key", mine), Placed(step, -1), delay=60)
        recado_kit.advance(86_400)
        assert recado_kit.drain(raise_errors=False) == 1
        # Neither transaction ends until the other has come as far.
        pathlib.Path(f"{round}-{step}-{mine}").touch()
        wait_until(lambda: len(list(pathlib.Path().glob(f"{round}-{step}-*"))) == 2)

    assert recado_db.execute("SELECT n FROM effects").fetchall() == [(mine,)] * 2
    assert len(recado_kit.published(Ping)) == len(recado_kit.dead_letters()) == 2

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.anyio
class TestAsync:
    @pytest.fixture
    async def recado_db(self):
        async with await psycopg.AsyncConnection.connect(os.environ["URL"]) as db:
            yield db
            await db.rollback()

    async def test_its_kit_is_awaited(self, recado_bus, recado_db, recado_kit):
        await recado_bus.apublish(recado_db, Ping(1))
        assert await recado_kit.published(Ping) == [Ping(1)]

def test_a_failing_handler(recado_bus, recado_db, recado_kit):
    recado_bus.publish(recado_db, Placed(1, -1))
    recado_kit.drain()
"""


def test_the_fixture_under_xdist_on_one_database(postgres_url, processes):
    shop = Shop(postgres_url)
    (processes.folder / "test_suite.py").write_text(SUITE)

    run = processes.python("-m", "pytest", "-n2", "--dist=each", env={"URL": postgres_url})

    assert run.wait() == 1
    assert "2 failed, 8 passed" in run.output
    assert '>           raise Boom("no flour")' in run.output
    assert (shop.effects(), shop.operator.status()["subscriptions"]) == ([], [])
