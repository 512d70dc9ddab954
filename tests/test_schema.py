"""Migrating, by recado or by a script, and which schemas a release will run on."""

import subprocess

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, text

import recado
from recado.operations import Operator
from tests.shop import Boom, Ping, Placed, Shop, attempts, collect, write
from tests.support.servers import find_program, fresh_database
from tests.support.waiting import wait_until


def test_migrating_again_changes_nothing(shop):
    shop.publish(Ping(1))

    assert shop.operator.migrate() == []
    shop.bus.migrate()

    assert len(shop.messages()) == 1


def test_nothing_lands_among_the_applications_own_tables(shop):
    names = shop.sql(
        """SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace
           UNION SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace"""
        if shop.postgres
        else "SELECT name FROM sqlite_master"
    )

    expected = "effects" if shop.postgres else ("effects", "recado_", "sqlite_")
    assert [name for (name,) in names if not name.startswith(expected)] == []


def test_with_no_tables_a_worker_and_an_operator_say_what_to_run(database_url):
    bus = recado.Bus(database_url, service="shop")

    for action in (bus.drain, Operator(bus).status, Operator(bus).dead_letters, bus.drain):
        with pytest.raises(recado.RecadoError, match="recado migrate"):
            action()


def test_the_printed_script_works_in_the_databases_own_shell(database_url, processes):
    if database_url.startswith("sqlite"):
        shell = [find_program("sqlite3"), "-bail", database_url.removeprefix("sqlite:///")]
    else:
        shell = [find_program("psql"), "-X", "-v", "ON_ERROR_STOP=1", database_url]
    if shell[0] is None:
        pytest.skip("a shell was not found: `apt-get install sqlite3 postgresql-client`")
    printing = processes.recado("migrate", database_url, "--sql", "--from", 0, "--to", 1)
    assert printing.wait() == 0
    assert printing.output == Operator(database_url).migration_script(0, 1)

    script = Operator(database_url).migration_script()
    subprocess.run(shell, input=script, text=True, check=True)

    assert Operator(database_url).migrate() == []
    shop = Shop(database_url)
    shop.publish(Ping(1))
    assert len(shop.messages()) == 1


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_the_script_runs_as_alembic_would_run_it_and_twice(postgres_url, driver):
    engine = create_engine(postgres_url.replace("://", f"+{driver}://"), poolclass=NullPool)

    for _ in range(2):
        with engine.begin() as db:
            db.execute(text(Operator(postgres_url).migration_script()))

    assert Operator(postgres_url).migrate() == []


def test_a_script_for_versions_that_do_not_exist_is_refused(sqlite_url):
    with pytest.raises(recado.ConfigurationError, match="version 0 to 999"):
        Operator(sqlite_url).migration_script(0, 999)


def upgrade(shop, oldest_reader):
    """Do what the next release's migration might."""
    for table in ("outbox", "pending", "inbox", "dead_letters", "subscriptions", "workers"):
        shop.sql(f"ALTER TABLE {shop.table(table)} ADD COLUMN novelty int NOT NULL DEFAULT 0")
    table = shop.table("migrations")
    shop.sql(f"INSERT INTO {table} SELECT max(version) + 1, {oldest_reader} FROM {table}")


def test_a_release_runs_on_the_next_releases_schema(shop):
    @shop.bus.subscribe("kitchen", redeliver=attempts(1))
    def cook(event: Placed, db: shop.Db):
        db.execute(write(event.n or "NULL"))

    with shop.bus.running():
        shop.publish(Placed(1, 1))
        wait_until(shop.effects)
        upgrade(shop, oldest_reader="max(version)")
        shop.publish(Placed(1, 2), Placed(1, 0))
        wait_until(shop.dead, timeout=10)
    shop.bus.migrate()
    shop.publish(Placed(2, 3))
    shop.bus.drain()

    assert shop.effects() == [1, 2, 3]


def test_a_schema_that_is_too_new_is_refused(shop):
    upgrade(shop, oldest_reader="max(version) + 1")

    for action in (shop.bus.drain, shop.bus.migrate, shop.operator.status):
        with pytest.raises(recado.SchemaError, match="Upgrade recado"):
            action()


@pytest.mark.parametrize("level", ["serializable", "repeatable read"])
def test_a_database_with_a_stricter_default_isolation(postgres_url, level):
    with psycopg.connect(postgres_url) as db:
        db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_isolation = '{level}'")
    shop, levels = Shop(postgres_url), set()
    other = shop.new_bus()
    audits = [collect(bus, "audit", Placed) for bus in (shop.bus, other)]

    def cook(event: Placed, message: recado.Message, db: shop.Db):
        levels.add(db.execute("SHOW transaction_isolation").fetchone()[0])
        db.execute(write(event.n))
        if event.n % 17 == 0 and message.attempt == 1:
            raise Boom

    for bus in (shop.bus, other):
        bus.subscribe("kitchen", redeliver=attempts(4))(cook)
    with other.running(), shop.bus.running():
        for start in range(0, 300, 10):
            shop.publish(*(Placed(n % 10, n) for n in range(start, start + 10)))
        shop.wait_for_backlog("kitchen")
        shop.wait_for_backlog("audit")

    assert sorted(shop.effects(), key=lambda n: n % 10) == sorted(range(300), key=lambda n: n % 10)
    assert sum(map(len, audits)) == 300
    assert levels == {level}


def test_a_database_that_is_not_in_utf8_is_refused(postgres_server):
    with fresh_database(postgres_server, "ENCODING 'LATIN1' LOCALE 'C'") as url:
        bus = recado.Bus(url, service="shop")
        for action in (bus.migrate, bus.drain):
            with pytest.raises(recado.SchemaError, match=r"LATIN1.*UTF8"):
                action()
