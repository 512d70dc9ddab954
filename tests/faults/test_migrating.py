"""Every replica of a deploy may migrate as it starts."""

from tests.faults.script import Subscription
from tests.faults.stage import Stage, jobs
from tests.support.waiting import wait_until

# Starting Python takes far longer than migrating, so they line up first and then go together.
RACER = """
import os, sys, time
import recado

bus = recado.Bus(sys.argv[1], service="racer")
if sys.argv[1].startswith("postgres"):
    import psycopg
import recado.operations
print("ready")
while not os.path.exists("go"):
    time.sleep(0.001)
bus.migrate()
"""


def test_ten_processes_migrate_at_once(database_url, processes):
    racers = [processes.python("-c", RACER, database_url) for _ in range(10)]
    wait_until(lambda: all(racer.output for racer in racers), "all to line up", timeout=60)

    (processes.folder / "go").touch()

    assert [racer.wait() for racer in racers] == [0] * 10
    stage = Stage(database_url, processes)
    assert stage.count("recado.migrations") == stage.count(
        "(SELECT DISTINCT version FROM recado.migrations) AS versions"
    )
    stage.publish(*jobs(range(3)))
    stage.drain(Subscription(stage.handle))
    stage.assert_all_well(range(3))
