"""Workers die without warning."""

import signal
from dataclasses import replace

import pytest

from tests.faults.script import Subscription
from tests.faults.stage import jobs


@pytest.mark.parametrize(
    ("handle", "style"),
    [("sqlite3", "db"), ("psycopg", "db"), ("asyncpg", "db"), ("asyncpg", "batch")],
)
def test_5000_messages_and_10_kills_make_5000_rows_in_order(stage_for, handle, style):
    stage = stage_for(handle)
    role = Subscription(handle, style=style, options={"batch": 20} if style == "batch" else {})
    stage.publish(*jobs(range(5000), lanes=100))

    for _ in range(5):
        pair = [stage.worker(replace(role, dies_after=300)) for _ in range(2)]
        assert [worker.wait() for worker in pair] == [-signal.SIGKILL] * 2
    assert 0 < stage.count() < 5000, "the kills should have come in the thick of the work"
    stage.drain(role)

    stage.assert_all_well(range(5000))


def test_a_message_that_kills_its_worker_takes_no_other_with_it(stage):
    role = Subscription(stage.handle, fatal=10)
    stage.publish(*jobs(range(21)))

    exits = []
    while 0 not in exits and len(exits) < 8:  # as a supervisor would
        exits.append(stage.worker(role, flags=["--drain"]).wait())

    # Two deaths in company make it a suspect, and three alone make it a dead letter.
    assert exits == [-signal.SIGKILL] * 5 + [0]
    stage.assert_effects(n for n in range(21) if n != 10)
    [letter] = stage.dead_letters()
    assert letter["key"] == "10"


def test_a_live_worker_takes_over_from_a_dead_one_and_spends_no_attempt(stage):
    stage.publish(*jobs(range(20), lanes=4))
    doomed = stage.worker(Subscription(stage.handle, style="late", gated=True))
    stage.wait_for_tries(4)
    stage.worker(Subscription(stage.handle, style="late"))
    stage.wait_for_workers(2)

    doomed.kill()

    stage.wait_for_effects(20)
    stage.assert_all_well(range(20))
    assert {one.attempt for one in stage.tries()} == {1}
