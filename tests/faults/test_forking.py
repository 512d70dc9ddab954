"""A pre-forking server makes its bus, and may use it, before it forks."""

from tests.faults.script import Subscription

SERVER = """
import os, sys
from contextlib import closing
import recado
from tests.faults.stage import connect, jobs

bus = recado.Bus(sys.argv[1], service="web")

def serve(first):
    with closing(connect(sys.argv[1])) as db:
        for job in jobs(range(first, first + 200)):
            os.write(1, f"{bus.publish(db, job)[0]}\\n".encode())
            db.commit()

serve(0)
for first in (200, 400, 600, 800):
    if os.fork() == 0:
        serve(first)
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(4)]))
"""


def test_ids_never_collide_across_forked_processes(stage):
    server = stage.processes.python("-c", SERVER, stage.url)

    assert server.wait() == 0
    assert len(set(server.output.split())) == 1000
    stage.drain(Subscription(stage.handle))
    stage.assert_all_well(range(1000))
