"""`--processes` and `--only` decide where the work runs."""

import os
import signal

import psutil

from tests.faults.script import Subscription
from tests.faults.stage import jobs
from tests.support.waiting import wait_until


def pids(stage):
    return {one.pid for one in stage.tries()}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def start_two_busy_processes(stage):
    role = Subscription(stage.handle, style="late", gated=True, options={"concurrency": 1})
    parent = stage.worker(role, flags=["--processes", 2])
    stage.publish(*jobs(range(100)))
    stage.wait_for_tries(2)
    assert len(pids(stage)) == 2
    return parent


def test_processes_share_the_work_and_stop_together(stage):
    parent = start_two_busy_processes(stage)
    stage.open_gate()
    stage.wait_for_effects(100)

    assert parent.stop() == 0

    assert all(is_gone(pid) for pid in pids(stage))
    stage.assert_all_well(range(100))


def test_a_process_that_dies_is_replaced(stage):
    parent = start_two_busy_processes(stage)

    os.kill(min(pids(stage) - {parent.pid}), signal.SIGKILL)

    wait_until(lambda: len(pids(stage)) == 3, "a new process to begin a message")
    stage.open_gate()
    stage.wait_for_effects(100)
    assert parent.stop() == 0
    stage.assert_all_well(range(100))


def test_processes_do_not_outlive_their_parent(on_sqlite):
    parent = start_two_busy_processes(on_sqlite)

    parent.send(signal.SIGKILL)
    on_sqlite.open_gate()

    wait_until(lambda: all(is_gone(pid) for pid in pids(on_sqlite)), "the orphans to stop")


def test_processes_drain_together(stage):
    stage.publish(*jobs(range(200), lanes=20))

    parent = stage.worker(Subscription(stage.handle), flags=["--processes", 2, "--drain"])

    assert parent.wait() == 0
    stage.assert_all_well(range(200))


def test_only_runs_the_named_subscriptions_and_the_others_wait(stage):
    roles = [Subscription(stage.handle, name) for name in ("work", "audit", "mail")]
    stage.publish(*jobs(range(10)))

    assert stage.worker(*roles, flags=["--drain", "--only", "work", "--only", "mail"]).wait() == 0

    stage.assert_effects(range(10), "work")
    stage.assert_effects(range(10), "mail")
    stage.assert_effects([], "audit")

    assert stage.worker(*roles, flags=["--drain", "--only", "audit"]).wait() == 0

    for role in roles:
        stage.assert_effects(range(10), role.name)
