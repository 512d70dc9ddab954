"""Mistakes in events, handlers and settings fail where they are written, with the fix."""

import asyncio
import functools
import math
import sqlite3
import typing
from dataclasses import dataclass
from datetime import datetime, timedelta

import psycopg
import pytest
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import recado
from tests.shop import Paid, Ping, Placed, Shop, attempts, collect, write


@pytest.fixture
def bus(sqlite_url):
    return recado.Bus(sqlite_url, service="shop")


def refused(match):
    return pytest.raises(recado.ConfigurationError, match=match)


@dataclass
class Undecorated:
    order: int


def bare(event): ...
def nothing(): ...
def not_an_event(event: Undecorated): ...
def two_events(one: Placed, other: Paid): ...
def two_handles(event: Ping, one: Session, other: sqlite3.Connection): ...
def only_a_message(message: recado.Message): ...
def batch_and_one(events: list[Ping], message: recado.Message): ...
def async_handle(event: Ping, db: AsyncSession): ...
async def blocking_handle(event: Ping, db: Session): ...
def other_database(event: Ping, db: psycopg.Connection): ...
def unresolved(event: "Missing"): ...  # noqa: F821
def generator(event: Ping):
    yield


def fine(event: Ping): ...


@pytest.mark.parametrize(
    ("handler", "fix"),
    [
        (bare, "`event`.*Annotate"),
        (nothing, "Annotate a parameter"),
        (not_an_event, "@recado.event"),
        (two_events, r"A \| B"),
        (two_handles, "Keep one"),
        (only_a_message, "topics="),
        (batch_and_one, r"list\[Message\]"),
        (async_handle, "async def"),
        (blocking_handle, "plain def"),
        (other_database, "sqlite"),
        (unresolved, "Missing"),
        (generator, "yield"),
    ],
)
def test_a_wrong_signature(bus, handler, fix):
    with refused(f"{handler.__name__}.*{fix}"):
        bus.subscribe("kitchen")(handler)


@pytest.mark.parametrize(
    "setting",
    [
        {"concurrency": 0},
        {"timeout": 0},
        {"timeout": math.nan},
        {"timeout": "5"},
        {"batch": 10},
        {"redeliver": 3},
        {"on_dead": "drop"},
        {"start": "latest"},
        {"start": datetime(2030, 1, 1)},
        {"formerly": ""},
        {"topics": "pings.*"},
    ],
    ids=str,
)
def test_a_wrong_subscription_setting(bus, setting):
    with refused(*setting):
        bus.subscribe("kitchen", **setting)(fine)


@pytest.mark.parametrize(
    "setting",
    [
        {"service": " "},
        {"lease": 0},
        {"retention": timedelta(days=-1)},
        {"max_connections": 3},
        {"max_message_size": 0},
        {"listen_url": "postgresql:///elsewhere"},
    ],
    ids=str,
)
def test_a_wrong_bus_setting(sqlite_url, setting):
    with refused(*setting):
        recado.Bus(sqlite_url, **{"service": "shop"} | setting)


@pytest.mark.parametrize("setting", [{"attempts": 0}, {"base": -1}, {"cap": math.inf}], ids=str)
def test_a_wrong_redelivery(setting):
    with refused(*setting):
        recado.Redelivery(**setting)


@pytest.mark.parametrize(("name", "fix"), [(fine, "needs a name"), ("orders.*", "topics=")])
def test_a_subscription_with_no_proper_name(bus, name, fix):
    with refused(fix):
        bus.subscribe(name)


def test_two_handlers_of_one_name_may_not_share_a_topic_or_disagree(bus):
    collect(bus, "kitchen", Ping, serial=True)

    with refused("already handles 'pings.sent'.*name of its own"):
        bus.subscribe("kitchen")(fine)
    with refused("serial"):
        collect(bus, "kitchen", Paid, serial=False)
    collect(bus, "kitchen", Paid)  # what was refused left nothing behind


@pytest.mark.parametrize("topic", ["", "orders.", "orders..placed", "a b", "orders.*", "x" * 201])
def test_a_wrong_topic(topic):
    with refused("is not a topic"):
        recado.event(topic)


def test_a_key_that_is_not_a_field():
    with refused("'id' is not a field of Undecorated.*order"):
        recado.event("orders.placed", key="id")(Undecorated)


def test_decorators_in_the_wrong_order():
    with refused("above @dataclass"):

        @dataclass
        @recado.event("orders.placed")
        class Event:
            order: int


def test_the_many_ways_to_write_a_handler(sqlite_url):
    shop, seen = Shop(sqlite_url), []

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    def quoted(db: "sqlite3.Connection", /, *, event: "Ping", bus: "recado.Bus", extra=5):
        db.execute(write(extra))
        seen.append("quoted" if bus is shop.bus else bus)

    def labelled(label, event: Ping):
        seen.append(label)

    class Cook:
        async def __call__(self, event: Ping):
            seen.append("object")

        def method(self, event: Ping | Paid):
            seen.append("method")

    handlers = [logged(quoted), functools.partial(labelled, "partial"), Cook(), Cook().method]
    for number, handler in enumerate(handlers):
        assert shop.bus.subscribe(f"way-{number}", redeliver=attempts(1))(handler) is handler
    shop.publish(Ping(1))
    shop.bus.drain()

    assert sorted(seen) == ["method", "object", "partial", "quoted"]
    assert shop.effects() == [5]


def test_a_plain_decorator_around_an_async_def_is_awaited(sqlite_url):
    shop, seen = Shop(sqlite_url), []

    async def cook(event: Ping):
        await asyncio.sleep(0)
        seen.append(event)

    logged = functools.wraps(cook)(lambda *args, **kwargs: cook(*args, **kwargs))
    shop.bus.subscribe("kitchen", redeliver=attempts(1))(logged)
    shop.publish(Ping(1))
    shop.bus.drain()

    assert (seen, shop.dead()) == ([Ping(1)], [])


def test_an_optional_handle_and_typings_list_mean_what_they_say(sqlite_url):
    shop, seen = Shop(sqlite_url), []

    @shop.bus.subscribe("kitchen", redeliver=attempts(1))
    def cook(
        events: typing.List[Ping],  # noqa: UP006
        messages: typing.List[recado.Message],  # noqa: UP006
        db: Session | None = None,
    ):
        seen.append((events, [message.id for message in messages], isinstance(db, Session)))

    ids = shop.publish(Ping(1), Ping(2))
    shop.bus.drain()

    assert seen == [([Ping(1), Ping(2)], ids, True)]


def test_a_key_may_name_a_property_but_not_a_method():
    @dataclass
    class Shipped:
        order: int

        @property
        def region(self): ...
        def route(self): ...

    recado.event("orders.shipped", key="region")(Shipped)
    with refused("'route' is not a field"):
        recado.event("orders.shipped", key="route")(Shipped)
