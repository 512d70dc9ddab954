"""What a message carries, what `publish` refuses, and what publishing does not cost."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from textwrap import dedent

import pytest

import recado
from tests.shop import Ping, Placed, Shop, collect, write


@recado.event("files.uploaded", version=3)
@dataclass
class Uploaded:
    text: str


@dataclass
class Louder(Uploaded):
    volume: int = 11


def test_what_a_message_carries(shop):
    ids = shop.publish(Placed(42), Uploaded("é"), headers={"note": "olá \0 🍞"})

    keyed, plain = shop.messages()

    assert [keyed.id, plain.id] == ids
    assert (keyed.source, keyed.topic, keyed.key, keyed.version) == (
        "shop",
        "orders.placed",
        "42",
        1,
    )
    assert (plain.key, plain.version, plain.attempt) == (None, 3, 1)
    assert (plain.payload.decode(), plain.data) == ('{"text":"é"}', {"text": "é"})
    assert keyed.headers == plain.headers == {"note": "olá \0 🍞"}
    assert (plain.causation_id, plain.correlation_id) == (None, plain.id)
    assert abs(plain.time - datetime.now(UTC)) < timedelta(seconds=30)


def test_a_mebibyte_is_the_limit_and_a_refusal_states_the_size(shop):
    largest = Uploaded("x" * (2**20 - len('{"text":""}')))
    seen = collect(shop.bus, "store", Uploaded)

    shop.publish(largest)
    with pytest.raises(recado.PublishError, match=r"1,048,578 bytes.*1,048,576"):
        shop.publish(Uploaded(largest.text + "é"))
    shop.bus.drain()

    assert seen == [largest]


def test_the_limit_is_a_setting_and_counts_headers(sqlite_url):
    shop = Shop(sqlite_url, max_message_size=50)

    shop.publish(Ping(1))
    with pytest.raises(recado.PublishError, match="limit of 50"):
        shop.publish(Ping(1), headers={"padding": "x" * 40})


def test_a_refusal_publishes_none_of_its_events_and_leaves_the_transaction_usable(shop):
    refusals = [
        ([Ping(1)], {}, "unpack"),
        (Ping, {}, "instance"),
        ({"n": 1}, {}, "@recado.event"),
        (Louder("a"), {}, "@recado.event"),
        (Placed("k" * 3000), {}, "key"),
        (Placed("a\0b"), {}, "NUL"),
        (Ping(1), {"headers": {"n": 1}}, "headers"),
        (Ping(1), {"delay": -1}, "delay"),
        (Ping(1), {"delay": float("nan")}, "delay"),
    ]
    with shop.transaction() as db:
        for event, options, fix in refusals:
            with pytest.raises(recado.RecadoError, match=fix):
                shop.bus.publish(db, Ping(0), event, **options)
        db.execute(write(1))
        shop.bus.publish(db, Placed("🍞" * 255))

    assert [message.key for message in shop.messages()] == ["🍞" * 255]
    assert shop.effects() == [1]


def test_the_first_argument_must_be_a_handle_on_the_buss_own_database():
    bus = recado.Bus("postgresql:///never_reached", service="shop")

    with pytest.raises(recado.PublishError, match="first argument"):
        bus.publish(Ping(1), Ping(2))
    with closing(sqlite3.connect(":memory:")) as db:
        with pytest.raises(recado.PublishError, match="first argument"):
            bus.publish(db.cursor(), Ping(1))
        with pytest.raises(recado.PublishError, match="bus is on postgresql"):
            bus.publish(db, Ping(1))


def test_a_process_that_only_publishes_starts_no_thread_and_opens_no_connection(shop, processes):
    script = f"""
        import os, sqlite3, threading, psycopg, recado
        from tests.shop import Ping, collect

        db = psycopg.connect({shop.url!r}) if {shop.postgres} else sqlite3.connect({shop.path!r})
        db.execute("SELECT count(*) FROM effects").fetchall()
        before = os.listdir("/dev/fd")
        bus = recado.Bus({shop.url!r}, service="shop")
        collect(bus, "kitchen", Ping)
        bus.publish(db, Ping(1))
        db.commit()
        assert os.listdir("/dev/fd") == before
        assert threading.active_count() == 1
    """

    assert processes.python("-c", dedent(script)).wait() == 0
    assert len(shop.messages()) == 1


def test_importing_recado_and_making_a_bus_loads_no_driver_and_touches_nothing(processes, tmp_path):
    script = """
        import sys, recado

        recado.Bus("sqlite:///untouched.db", service="shop")
        recado.Bus("postgresql:///untouched", service="shop")
        heavy = "sqlite3 psycopg asyncpg sqlalchemy django pydantic typer rich".split()
        assert not set(heavy) & set(sys.modules), set(heavy) & set(sys.modules)
    """

    assert processes.python("-c", dedent(script)).wait() == 0
    assert not (tmp_path / "untouched.db").exists()
