"""The usual ways to name a database all connect, and none of them shows its password."""

import logging
import socket
import traceback
from urllib.parse import quote, urlsplit

import asyncpg
import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import recado
from recado.operations import Operator
from tests.shop import Ping, Shop, write
from tests.support.servers import HOST, Postgres, answers, fresh_database
from tests.support.waiting import wait_until

PASSWORD = "hunter2@:/?#%+ &é"
ESCAPED = quote(PASSWORD, safe="")


@pytest.fixture(scope="module")
def guarded_server():
    """A private server where the user `ana`, an ordinary one, must give her password."""
    with Postgres() as server, psycopg.connect(server.url, autocommit=True) as db:
        db.execute(f"CREATE ROLE ana LOGIN CREATEDB PASSWORD '{PASSWORD}'")
        [(rules,)] = db.execute("SHOW hba_file")
        with open(rules, "w") as file:
            file.write(f"host all all {HOST}/32 scram-sha-256\n")
        db.execute("SELECT pg_reload_conf()")
        wait_until(lambda: not answers(server.url), "the server to ask for passwords")
        yield server.url.replace("postgres@", f"ana:{ESCAPED}@")


@pytest.fixture
def shop(guarded_server):
    with fresh_database(guarded_server) as url:
        yield Shop(url)


def handle_on_every_driver(bus):
    @bus.subscribe("psycopg")
    def one(event: Ping, db: psycopg.Connection):
        db.execute(write(1))

    @bus.subscribe("asyncpg")
    async def two(event: Ping, db: asyncpg.Connection):
        await db.execute(write(2))

    @bus.subscribe("session")
    def three(event: Ping, db: Session):
        db.execute(sqlalchemy.text(write(3)))

    @bus.subscribe("async-session")
    async def four(event: Ping, db: AsyncSession):
        await db.execute(sqlalchemy.text(write(4)))


@pytest.mark.parametrize(
    "form",
    [
        "postgres://ana:{password}@{place}",
        "postgresql+asyncpg://ana:{password}@{place}?sslmode=prefer",
        "postgresql+asyncpg://ana:{password}@{place}?ssl=disable&prepared_statement_cache_size=0",
        "postgresql+psycopg2://ana:{password}@{place}?sslmode=disable&connect_timeout=5",
        "postgresql://{place}?user=ana&password={password}&options=-c%20work_mem%3D8MB",
        "engine",
    ],
)
def test_it_connects_on_every_driver(shop, form, caplog):
    caplog.set_level(logging.DEBUG, "recado")
    target = form.format(password=ESCAPED, place=shop.url.rpartition("@")[2])
    if form == "engine":
        url = shop.url.replace("://", "+psycopg://")
        target = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    bus = recado.Bus(target, service="shop")
    handle_on_every_driver(bus)

    bus.migrate()
    shop.publish(Ping(1))
    bus.drain()

    assert sorted(shop.effects()) == [1, 2, 3, 4]
    assert "hunter2" not in f"{bus!r} {caplog.text} {Operator(bus).status()}"


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind((HOST, 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://ana:hunter2@{host}:{closed}/shop",
        "postgresql://ana:hunter2@{host}:{port}/postgres",
        "postgresql://ana:{password}@{host}:{port}/missing",
        "postgresql://{host}:{port}/postgres?user=ana&password=hunter2",
        "postgresql://ana:hunter2@{host}:{port}/postgres?nonsense=1",
        "postgresql://ana:hunter2@{host}:port/postgres",
        "postgresql://ana:hunter2%zz@{host}:{port}/postgres",
        "postgresql://ana:hunter2/x@{host}:{port}/postgres",
        "postgresql://ana:hunter2?x@{host}:{port}/postgres",
        "postgresql://ana:[hunter2]@{host}:{port}/postgres",
        "postgresql:/ana:hunter2@{host}:{port}/postgres",
        "mysql://ana:hunter2@{host}:{closed}/shop",
    ],
)
def test_no_error_or_log_shows_the_password(guarded_server, closed_port, form, caplog):
    caplog.set_level(logging.DEBUG, "recado")
    port = urlsplit(guarded_server).port
    url = form.format(host=HOST, port=port, closed=closed_port, password=ESCAPED)

    for action in (recado.Bus.migrate, recado.Bus.drain, lambda bus: Operator(bus).status()):
        with pytest.raises(recado.RecadoError) as caught:
            action(recado.Bus(url, service="shop"))
        assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    ("database", "fix"),
    [
        ("sqlite://", "Use a file"),
        ("sqlite:///:memory:", "Use a file"),
        ("sqlite://shop.db", "three slashes"),
        ("shop.db", "sqlite:///"),
        (None, "must be a URL"),
    ],
)
def test_what_is_not_a_usable_database(database, fix):
    with pytest.raises(recado.ConfigurationError, match=fix):
        recado.Bus(database, service="shop").migrate()


def test_a_relative_sqlite_path_is_fixed_when_the_bus_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bus = recado.Bus("sqlite:///my shop #1.db", service="shop")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    bus.migrate()
    bus.drain()

    assert [path.name for path in tmp_path.rglob("*.db")] == ["my shop #1.db"]
    assert (tmp_path / "my shop #1.db").exists()


@pytest.mark.parametrize("password", ["hunter2?x=9", "1234?x=9", "hunter2?"])
def test_a_password_cut_short_by_a_question_mark_is_refused(password):
    with pytest.raises(recado.ConfigurationError, match="Percent-encode") as caught:
        recado.Bus(f"postgresql://ana:{password}@{HOST}/shop", service="shop")

    assert password[:4] not in "".join(traceback.format_exception(caught.value))


def test_an_engines_options_reach_every_driver(postgres_url):
    shop = Shop(postgres_url)
    shop.sql("CREATE SCHEMA app; ALTER TABLE effects SET SCHEMA app")
    url = sqlalchemy.make_url(postgres_url).set(drivername="postgresql+psycopg")
    url = url.update_query_dict({"options": "-c search_path=app"})
    bus = recado.Bus(sqlalchemy.create_engine(url), service="shop")
    handle_on_every_driver(bus)

    shop.publish(Ping(1))
    with bus.running():
        wait_until(lambda: len(shop.sql("SELECT n FROM app.effects")) == 4, timeout=10)
