"""Modules of handlers, a factory, the application's own sessions, and resources by type."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import NewType, Protocol

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy import event as events
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import recado
from tests.shop import Boom, Paid, Ping, Placed, Shop, attempts, collect, write
from tests.support.waiting import wait_until


def refused(match):
    return pytest.raises(recado.ConfigurationError, match=match)


# Modules


def test_modules_nest_share_a_subscription_and_count_once_however_included(shop):
    orders, payments, package = (recado.Handlers() for _ in range(3))
    placed = collect(orders, "kitchen", Placed, serial=True)
    package.include(orders, payments)
    shop.bus.include(package, orders)
    shop.bus.include(package)
    paid = collect(payments, "kitchen", Paid)  # after it was included

    shop.publish(Placed(1), Paid(1))
    shop.bus.drain()

    assert (placed, paid) == ([Placed(1)], [Paid(1)])
    assert [row["name"] for row in shop.operator.status()["subscriptions"]] == ["kitchen"]


def test_one_module_serves_two_buses_and_each_gives_itself(lite):
    module, given = recado.Handlers(), []

    @module.subscribe("kitchen")
    def cook(event: Ping, bus: recado.Bus):
        given.append(bus)

    buses = [lite.new_bus("north"), lite.new_bus("south")]
    for bus in buses:
        bus.include(module)
    lite.publish(Ping(1))
    for bus in buses:
        bus.drain()

    assert given == buses


def test_what_cannot_be_included(lite):
    one, other, elsewhere = (recado.Handlers() for _ in range(3))
    collect(one, "kitchen", Ping)
    collect(other, "kitchen", Ping)

    @elsewhere.subscribe("audit")
    def record(event: Ping, db: psycopg.Connection): ...

    with refused(r"not a module.*kitchen\.handlers"):
        lite.bus.include(asyncio)
    with refused("'kitchen' already handles 'pings.sent'"):
        lite.bus.include(one, other)
    with refused("record.*the bus is on sqlite"):
        lite.bus.include(elsewhere)


# A factory

APP = """
import os
import recado
from tests.shop import Ping

handlers = recado.Handlers()

class Mailer:
    pass

def note(what):
    with open("notes", "a") as file:
        print(os.getpid(), what, file=file)

def resources():
    note("opened")
    yield () if os.environ.get("NO_MAILER") else Mailer()
    note("closed")

@handlers.subscribe("mail")
def mail(event: Ping, mailer: Mailer):
    note("handled")

def make_bus():
    bus = recado.Bus(os.environ["URL"], service="shop", lifespan=resources)
    bus.include(handlers)
    return bus
"""


def test_a_factory_builds_each_process_its_bus_and_its_resources_once(shop, processes):
    (processes.folder / "app.py").write_text(APP)
    (notes := processes.folder / "notes").touch()
    shop.publish(*map(Ping, range(20)))

    worker = processes.run("app:make_bus", "--factory", "--processes=2", env={"URL": shop.url})
    wait_until(lambda: len(shop.operator.status()["workers"]) == 2, "both processes")
    shop.wait_for_backlog("mail")
    assert worker.stop() == 0

    lines = [line.split() for line in notes.read_text().splitlines()]
    stories = [[what for by, what in lines if by == pid] for pid in {pid for pid, _ in lines}]
    assert [(story[0], story[-1]) for story in stories] == [("opened", "closed")] * 2
    assert [what for story in stories for what in story[1:-1]] == ["handled"] * 20


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["app:make_bus"], "--factory"),
        (["app:Mailer", "--factory"], "not a recado.Bus"),
        (["app:make_bus", "--factory"], "mail asks for a Mailer as `mailer`"),
        (["app:make_bus", "--factory", "--processes=2"], "mail asks for a Mailer as `mailer`"),
    ],
    ids=["no flag", "no bus", "no resource", "no resource in two processes"],
)
def test_a_worker_that_is_wired_wrongly_exits_and_says_why(lite, processes, arguments, words):
    (processes.folder / "app.py").write_text(APP)

    worker = processes.run(*arguments, env={"URL": lite.url, "NO_MAILER": "1"})

    assert worker.wait(30) != 0
    assert words in " ".join(worker.output.split())
    assert "Traceback" not in worker.output


# Sessions


class Audited(Session):
    pass


def engine_for(url, create=create_engine):
    lite = "aiosqlite" if create is create_async_engine else "pysqlite"
    driver = lite if url.startswith("sqlite") else "psycopg"
    return create(url.replace("://", f"+{driver}://", 1), poolclass=NullPool)


@pytest.mark.parametrize("kind", ["bound", "unbound"])
def test_a_sessionmakers_class_options_and_events_apply_in_handlers(shop, kind):
    engine, found, committed = engine_for(shop.url), set(), []
    maker = sessionmaker(
        None if kind == "unbound" else engine, class_=Audited, autoflush=False, info={"app": 1}
    )
    events.listen(maker, "before_commit", lambda db: db.execute(text(write(100))))
    events.listen(maker, "after_commit", lambda db: committed.append(shop.effects()))
    bus = shop.new_bus(sessions=maker)

    @bus.subscribe("kitchen", redeliver=attempts(2))
    def cook(event: Ping, message: recado.Message, db: Session):
        found.add((isinstance(db, Audited), db.autoflush, db.info["app"]))
        db.execute(text(write(message.attempt)))
        if message.attempt == 1:
            raise Boom

    shop.publish(Ping(1))
    bus.drain()

    assert (found, committed) == ({(True, False, 1)}, [[2, 100]])


def test_a_scoped_session_is_refused(lite):
    with refused("session_factory"):
        lite.new_bus(sessions=scoped_session(sessionmaker()))


def test_a_session_can_neither_route_around_its_transaction_nor_close_or_commit_it(shop):
    engine = engine_for(shop.url)

    class Routing(Session):
        def get_bind(self, *args, **options):
            return engine

    bus = shop.new_bus(sessions=sessionmaker(class_=Routing))

    @bus.subscribe("kitchen", redeliver=attempts(2))
    def cook(event: Ping, message: recado.Message, db: Session):
        with db:
            db.execute(text(write(message.attempt)))
            db.connection().connection.commit()
        if message.attempt == 1:
            raise Boom

    shop.publish(Ping(1))
    bus.drain()

    assert shop.effects() == [2]


def test_each_delivery_is_a_checkout_with_the_engines_own_options(shop):
    engine, tenant, story = engine_for(shop.url), ContextVar("tenant"), []
    events.listen(engine, "checkout", lambda *_: story.append(tenant.get(None)))
    events.listen(engine, "checkin", lambda *_: story.append("in"))
    bus = shop.new_bus(sessions=sessionmaker(engine))
    bus.carry(tenant)

    @bus.subscribe("kitchen", concurrency=1)
    def cook(event: Ping, db: Session):
        story.append(db.connection().get_execution_options().get("schema_translate_map"))
        db.connection().execution_options(schema_translate_map={None: tenant.get()})

    shop.publish(Ping(1), headers={"tenant": "acme"})
    shop.publish(Ping(2), headers={"tenant": "bolt"})
    bus.drain()

    assert story[-6:] == ["acme", None, "in", "bolt", None, "in"]


def test_a_maker_of_each_kind_serves_its_own_handlers_on_its_own_engine(shop):
    engines = engine_for(shop.url), engine_for(shop.url, create_async_engine)
    makers = sessionmaker(engines[0], info={"n": 1}), async_sessionmaker(engines[1], info={"n": 2})
    statements = [], []
    for engine, seen in zip((engines[0], engines[1].sync_engine), statements, strict=True):
        events.listen(engine, "before_cursor_execute", lambda *a, seen=seen: seen.append(a[2]))
    bus = shop.new_bus(sessions=makers)

    @bus.subscribe("kitchen", redeliver=attempts(1))
    def cook(event: Ping, db: Session):
        db.execute(text(write(db.info["n"])))

    @bus.subscribe("audit", redeliver=attempts(1))
    async def record(event: Ping, message: recado.Message):
        async with message.transaction(AsyncSession) as db:
            await db.execute(text(write(db.info["n"])))

    shop.publish(Ping(1))
    bus.drain()

    assert sorted(shop.effects()) == [1, 2]
    assert [[sql for sql in seen if "effects" in sql] for seen in statements] == [
        [write(1)],
        [write(2)],
    ]


def test_what_a_before_commit_event_publishes_commits_with_the_handler(shop):
    maker = sessionmaker(engine_for(shop.url))
    bus = shop.new_bus(sessions=maker)
    events.listen(maker, "before_commit", lambda db: bus.publish(db, *db.info["events"]))
    paid = collect(bus, "audit", Paid)

    @bus.subscribe("kitchen", redeliver=attempts(1))
    def cook(event: Placed, db: Session):
        db.info["events"] = [Paid(event.order)]

    shop.publish(Placed(1))
    bus.drain()

    assert (paid, shop.dead()) == ([Paid(1)], [])


def test_what_is_not_a_usable_sessionmaker(lite):
    engine = engine_for(lite.url)

    for wrong in (engine, Session(engine), Session):
        with refused("must be a sessionmaker"):
            lite.new_bus(sessions=wrong)
    with refused("binds="):
        lite.new_bus(sessions=sessionmaker(binds={Audited: engine}))


def test_a_sessionmaker_on_another_database_is_refused_by_start_up(shop, tmp_path):
    other = Shop(f"sqlite:///{tmp_path / 'other.db'}")

    with pytest.raises(recado.ConfigurationError, match="database"):
        bus = shop.new_bus(sessions=sessionmaker(engine_for(other.url)))

        @bus.subscribe("kitchen")
        def cook(event: Ping, db: Session): ...

        bus.drain()


# Resources


class Mailer:
    pass


class SmtpMailer(Mailer):
    pass


class Sender(Protocol):
    def send(self): ...


Token = NewType("Token", str)
MAILER = SmtpMailer()


def providing(value):
    def lifespan():
        yield value

    return lifespan


@pytest.mark.parametrize("form", ["generator", "async generator", "manager", "async manager"])
def test_a_lifespan_is_entered_once_before_any_handler_and_left_after_the_last(lite, form):
    story, began = [], threading.Event()

    def blocking(bus):
        story.append(bus)
        yield MAILER
        story.append("closed")

    async def awaited(bus):
        for value in blocking(bus):
            yield value

    forms = {
        "generator": blocking,
        "async generator": awaited,
        "manager": contextmanager(blocking),
        "async manager": asynccontextmanager(awaited),
    }
    bus = lite.new_bus(lifespan=forms[form])

    @bus.subscribe("mail")
    async def mail(event: Ping, mailer: Mailer):
        began.set()
        await asyncio.sleep(0.05)  # still running when the worker is told to stop
        story.append(mailer)

    lite.publish(Ping(1))
    assert story == []
    with bus.running():
        assert began.wait(10)

    assert story == [bus, MAILER, "closed"]


@pytest.mark.parametrize(
    ("yielded", "wanted", "expected"),
    [
        pytest.param(MAILER, SmtpMailer, MAILER, id="its class"),
        pytest.param((Boom(), MAILER), Mailer, MAILER, id="a base class"),
        pytest.param({SmtpMailer: Boom(), Mailer: MAILER}, Mailer, MAILER, id="the exact one"),
        pytest.param({Sender: MAILER}, Sender, MAILER, id="a protocol"),
        pytest.param({Token: "secret"}, Token, "secret", id="a new type"),
        pytest.param({"mailer": MAILER}, Mailer, MAILER, id="FastAPI's state"),
        pytest.param(MAILER, Mailer | None, MAILER, id="optional"),
        pytest.param(None, Mailer, "default", id="optional and missing"),
    ],
)
def test_a_resource_is_found_by_type(lite, yielded, wanted, expected):
    bus, given = lite.new_bus(lifespan=providing(yielded)), []

    @bus.around
    def hook(resource: wanted = "default"):
        given.append(resource)
        yield

    @bus.subscribe("mail")
    def mail(event: Ping, db: lite.Db, resource: wanted = "default"):
        given.append(resource)

    lite.publish(Ping(1))
    bus.drain()

    assert given == [expected, expected]


@pytest.mark.parametrize("asker", ["handler", "when_dead", "hook"])
@pytest.mark.parametrize(
    ("yielded", "problem"), [(None, "nobody provides"), ((MAILER, SmtpMailer()), "provides 2")]
)
def test_a_missing_or_ambiguous_resource_stops_the_start_by_name(lite, asker, yielded, problem):
    closed = []

    def lifespan():
        try:
            yield yielded
        finally:
            closed.append(True)

    def needy(event: Ping, post: Mailer): ...
    def needy_hook(post: Mailer):
        yield

    bus = lite.new_bus(lifespan=lifespan)
    if asker == "handler":
        bus.subscribe("mail")(needy)
    else:
        collect(bus, "mail", Ping, when_dead=needy if asker == "when_dead" else None)
    if asker == "hook":
        bus.around(needy_hook)

    with refused(f"needy.* asks for a Mailer as `post`.*{problem}"):
        bus.drain()
    assert (closed, lite.operator.status()["subscriptions"]) == ([True], [])


def test_a_worker_needs_only_the_resources_of_what_it_serves(lite):
    seen = collect(lite.bus, "kitchen", Ping)

    @lite.bus.subscribe("mail")
    def mail(event: Ping, mailer: Mailer): ...

    lite.publish(Ping(1))
    lite.bus.drain(only="kitchen")

    assert seen == [Ping(1)]


def test_a_lifespan_that_fails_or_does_not_yield(lite):
    def failing():
        raise Boom
        yield

    async def returning():
        return MAILER

    with pytest.raises(Boom):
        lite.new_bus(lifespan=failing).drain()
    for lifespan in (returning, lambda: MAILER):
        with refused("must yield"):
            lite.new_bus(lifespan=lifespan).drain()
    with refused("lifespan must be a function"):
        lite.new_bus(lifespan=MAILER)
    assert lite.operator.status()["workers"] == []
