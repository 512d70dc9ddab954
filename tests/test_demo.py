"""`recado demo` counts honestly, and leaves nothing behind however it ends."""

import json
import os
import signal
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from recado.cli.demo import restaurant, tally
from recado.cli.demo.databases import connect
from recado.cli.demo.restaurant import OrderPlaced
from recado.cli.demo.tally import Tally
from tests.support.servers import free_port
from tests.support.waiting import wait_until


@pytest.fixture
def temp():
    # Not under tmp_path: the demo keeps a socket here, and a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def demo(processes, temp):
    return lambda *options: processes.recado("demo", *options, env={"TMPDIR": str(temp)})


def group_of(process):
    members = []
    for candidate in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(candidate.pid) == process.pid and candidate.status() != "zombie":
                members.append(candidate)
    return members


def wait_until_busy(process):
    wait_until(lambda: len(group_of(process)) >= 8, "the shops and kitchens to start")


def contents(url):
    with psycopg.connect(url) as db:
        names = "SELECT datname FROM pg_database UNION SELECT nspname FROM pg_namespace"
        return set(db.execute(f"{names} UNION SELECT relname FROM pg_class"))


def assert_flawless(report, orders):
    counts = dict(report["with_recado"])
    assert counts.pop("kills") > 5
    assert Tally(**counts) == Tally(orders, handled=orders, lost=0, doubled=0, out_of_order=0)
    other = report["without_recado"]
    assert other["kills"] > 5
    assert other["placed"] == other["handled"] + other["lost"] == orders


def test_on_sqlite_it_loses_nothing_and_leaves_nothing(demo, temp):
    process = demo("--orders", 600, "--json")

    assert process.wait(100) == 0
    assert_flawless(json.loads(process.output), 600)
    assert list(temp.iterdir()) == []
    wait_until(lambda: not group_of(process), "every process to end")


def test_on_postgres_it_loses_nothing_and_leaves_nothing(demo, own_postgres):
    before = contents(own_postgres.url)

    process = demo("--orders", 600, "--json", "--database", own_postgres.url)

    assert process.wait(100) == 0
    assert_flawless(json.loads(process.output), 600)
    assert contents(own_postgres.url) == before


def test_it_ends_with_a_table(demo):
    process = demo("--orders", 20)

    assert process.wait(100) == 0
    rows = [[cell.strip() for cell in line.split("│")[1:3]] for line in process.output.splitlines()]
    for row in (["placed", "20"], ["handled", "20"], ["lost", "0"], ["doubled", "0"]):
        assert row in rows


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_an_interrupted_demo_cleans_up(demo, temp, number):
    process = demo("--orders", 100_000)
    wait_until_busy(process)
    assert list(temp.glob("recado-demo-*"))

    os.killpg(process.pid, number)  # as a terminal does

    assert process.wait() == 128 + number
    assert "Traceback" not in process.output
    assert list(temp.iterdir()) == []
    wait_until(lambda: not group_of(process), "every process to end")


def test_its_processes_do_not_outlive_a_killed_demo(demo):
    process = demo("--orders", 100_000)
    wait_until_busy(process)

    process.send(signal.SIGKILL)

    wait_until(lambda: not group_of(process), "every process to end")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("sqlite:///mine.db", "Leave it out"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/shop", "could not"),
        ("postgresql://me:hunter2%zz@127.0.0.1:{port}/shop", "not a valid"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/?dbname=shop", "path"),
    ],
)
def test_an_unusable_database_is_explained_without_its_password(demo, url, advice):
    process = demo("--database", url.format(port=free_port()))

    assert process.wait() != 0
    assert advice in " ".join(process.output.split())
    assert "hunter2" not in process.output
    assert "Traceback" not in process.output


def test_the_count_finds_each_kind_of_fault(database_url):
    restaurant.create_tables(database_url)
    orders = {n: OrderPlaced(n, customer=n % 2) for n in range(1, 8)}
    with closing(connect(database_url)) as db:
        for order in orders.values():
            restaurant.save_order(db, order)
        # 2 passes 1, but is another customer's. 5 passes 3. 2 comes three times, and 7 never.
        for n in (2, 1, 5, 3, 4, 2, 6, 2):
            restaurant.write_ticket(db, orders[n])

        assert tally.count(db) == Tally(placed=7, handled=6, lost=1, doubled=2, out_of_order=1)


@pytest.mark.parametrize("fault", ["lost", "doubled", "out_of_order"])
def test_any_fault_is_a_flaw(fault):
    counts = {"placed": 5, "handled": 5, "lost": 0, "doubled": 0, "out_of_order": 0}

    assert Tally(**counts).flawless
    assert not Tally(**{**counts, fault: 1}).flawless
