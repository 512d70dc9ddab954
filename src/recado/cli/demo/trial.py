"""Runs both versions side by side, and kills the same process in each at the same moments."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle

from recado.cli.demo import tally
from recado.cli.demo.crew import Crew, Version, start_fork_server
from recado.cli.demo.databases import Connection, connect, scratch_database
from recado.cli.demo.with_recado import WithRecado
from recado.cli.demo.without_recado import WithoutRecado
from recado.errors import RecadoError

VICTIMS = ("shop", "kitchen 1", "shop", "kitchen 2")
SECONDS_BETWEEN_KILLS = (0.05, 0.2)
PATIENCE = 60.0


class Side:
    """One version of the restaurant: its processes, and a view of its tables."""

    def __init__(self, crew: Crew, db: Connection) -> None:
        self.crew = crew
        self.db = db
        self.placed = self.handled = 0


@contextmanager
def set_up(orders: int, server: str | None) -> Iterator[dict[str, Side]]:
    """Start both sides. Leaving ends every process, and then removes every database."""
    with ExitStack() as stack:
        first, second, queue = (stack.enter_context(scratch_database(server)) for _ in range(3))
        versions: dict[str, Version] = {
            "with recado": WithRecado(first),
            "without recado": WithoutRecado(second, queue),
        }
        for version in versions.values():
            version.prepare()
        start_fork_server([__name__, *(["psycopg", "asyncpg"] if server else [])])
        sides = {}
        for name, version in versions.items():
            db = stack.enter_context(closing(connect(version.url)))
            crew = Crew(version, orders)
            stack.callback(crew.stop)
            crew.start()
            sides[name] = Side(crew, db)
        yield sides


def rounds(sides: list[Side]) -> Iterator[None]:
    """Kill and look, in turn, until both sides have finished. Yields after each look."""
    victims = cycle(VICTIMS)
    last_progress = time.monotonic()
    finished = False
    while not finished:
        # At random, and blind to what the victim is doing.
        time.sleep(random.uniform(*SECONDS_BETWEEN_KILLS))
        if all(side.crew.is_open for side in sides):  # so that neither side is killed more often
            victim = next(victims)
            for side in random.sample(sides, len(sides)):
                side.crew.kill(victim)
        states = [side.crew.finished() for side in sides]
        finished = all(states)
        for side in sides:
            progress = tally.progress(side.db)
            if progress != (side.placed, side.handled):
                side.placed, side.handled = progress
                last_progress = time.monotonic()
        if time.monotonic() - last_progress > PATIENCE:
            raise RecadoError(f"The demo gave up: nothing has moved for {PATIENCE:g} seconds.")
        yield
