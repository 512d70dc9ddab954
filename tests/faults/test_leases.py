"""A slow worker keeps its messages, and a frozen one loses them."""

import signal
from dataclasses import replace

import pytest

from tests.faults.events import Chore
from tests.faults.script import LEASE, Subscription
from tests.faults.stage import jobs


def assert_each_began_once(stage, numbers):
    assert sorted(one.n for one in stage.tries()) == list(numbers)


def run_on_two_workers(stage, role, count):
    """The second worker stands ready to take over whatever the first lets slip."""
    workers = [stage.worker(role) for _ in range(2)]
    stage.wait_for_workers(2)
    stage.publish(*jobs(range(count)))
    stage.wait_for_effects(count)
    assert [worker.stop() for worker in workers] == [0, 0]


@pytest.mark.parametrize(
    "role",
    [
        pytest.param(Subscription("sqlite3", style="late"), id="sqlite"),
        pytest.param(Subscription("psycopg"), id="thread"),
        pytest.param(Subscription("asyncpg"), id="coroutine"),
        pytest.param(Subscription("asyncpg", blocks_loop=True), id="blocked-loop"),
    ],
)
def test_a_healthy_handler_that_outlasts_the_lease_runs_once(stage_for, role):
    stage = stage_for(role.handle)

    run_on_two_workers(stage, replace(role, pause=3 * LEASE), count=1)

    stage.assert_all_well([0])
    assert_each_began_once(stage, [0])


def test_holding_sqlites_write_lock_past_the_lease_costs_nobody_a_message(on_sqlite):
    # One message each, so that both workers have a lease to lose while the other holds the lock.
    role = Subscription("sqlite3", pause=2 * LEASE, options={"concurrency": 1})

    run_on_two_workers(on_sqlite, role, count=3)

    on_sqlite.assert_all_well(range(3))
    assert_each_began_once(on_sqlite, range(3))


def test_a_neighbour_in_another_process_keeps_its_lease_while_sqlite_is_locked(on_sqlite):
    stage = on_sqlite
    neighbour = Subscription("sqlite3", style="late", gated=True)
    stage.publish(*jobs([0]))
    stage.worker(neighbour)
    stage.wait_for_tries(1)

    # This one holds the lock for two leases, and is then the first to look for dead workers.
    stage.worker(neighbour, Subscription("sqlite3", name="hog", pause=2 * LEASE, keyed=False))
    stage.publish(Chore(1), Chore(2))
    stage.wait_for_effects(2)
    stage.open_gate()
    stage.wait_for_effects(3)

    stage.assert_all_well([0])
    assert_each_began_once(stage, range(3))


def test_prefetched_messages_do_not_expire_while_they_wait_their_turn(stage):
    role = Subscription(stage.handle, style="late", options={"concurrency": 1})

    run_on_two_workers(stage, replace(role, quick_until=20, pause=LEASE / 4), count=40)

    stage.assert_all_well(range(40))
    assert_each_began_once(stage, range(40))


@pytest.mark.parametrize(
    "role",
    [
        pytest.param(Subscription("sqlite3", style="late"), id="sqlite"),
        pytest.param(Subscription("psycopg", style="late"), id="before-its-transaction"),
        pytest.param(Subscription("psycopg"), id="in-its-transaction"),
        pytest.param(Subscription("psycopg", locks_row=True), id="holding-a-row-lock"),
        pytest.param(Subscription("asyncpg", locks_row=True), id="async-holding-a-row-lock"),
    ],
)
def test_a_frozen_worker_cannot_commit_what_another_has_done(stage_for, role):
    stage = stage_for(role.handle)
    stage.publish(*jobs([0]))
    frozen = stage.worker(replace(role, gated=True))
    stage.wait_for_tries(1)

    stage.freeze(frozen)
    other = stage.worker(role)
    stage.wait_for_effects(1)
    assert other.stop() == 0
    stage.open_gate()
    frozen.send(signal.SIGCONT)

    # It has lost that message, but must go back to work.
    stage.publish(*jobs([1]))
    stage.wait_for_effects(2)
    assert frozen.stop() == 0
    stage.assert_all_well([0, 1])
    assert stage.query("SELECT pid FROM effects ORDER BY n") == [(other.pid,), (frozen.pid,)]
    assert stage.query("SELECT total FROM counter") == [(2 if role.locks_row else 0,)]


@pytest.mark.parametrize(
    "role",
    [
        pytest.param(Subscription("asyncpg", style="late"), id="before-its-transaction"),
        pytest.param(Subscription("asyncpg", locks_row=True), id="holding-a-row-lock"),
    ],
)
def test_a_handler_that_blocks_the_loop_past_its_limit_loses_its_message(on_postgres, role):
    stage = on_postgres
    stage.publish(*jobs([0]))
    stuck = stage.worker(replace(role, gated=True, blocks_loop=True, options={"timeout": 0.2}))
    stage.wait_for_tries(1)

    other = stage.worker(role)
    stage.wait_for_effects(1, timeout=30)
    stage.open_gate()

    assert (stuck.stop(), other.stop()) == (0, 0)
    stage.assert_all_well([0])
    assert stage.query("SELECT pid FROM effects") == [(other.pid,)]
