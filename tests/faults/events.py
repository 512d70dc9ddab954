"""The events that the tests publish and their workers handle."""

from dataclasses import dataclass

import recado


@recado.event("jobs.ordered", key="lane")
@dataclass
class Job:
    n: int
    lane: int


@recado.event("chores.ordered")
@dataclass
class Chore:
    """Like a job, but with no key."""

    n: int
    lane: int = 0
