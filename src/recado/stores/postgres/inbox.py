"""Relaying and claiming on PostgreSQL. The work is in the schema's functions."""

from itertools import starmap
from time import monotonic

from recado.messaging.records import Claim, Claimed
from recado.stores.shared.inbox import RELAY_BATCH, Inbox
from recado.stores.shared.sql import Sql

_START_OVER_EVERY = 60.0  # in case a fail-over, unseen behind a pooler, has set the sequence back


class PostgresInbox(Inbox):
    """The relay works in sweeps, each up to the last seq that had committed when it began.

    A message that commits late, behind the sweep, waits for the next. Whatever must follow it
    drew its seq after that commit, so it lies beyond this sweep's horizon and waits too.

    Sweeps begin at a floor, below which every transaction has ended. Without it, each would step
    over all the deleted rows that a long transaction keeps vacuum from removing.
    """

    def __init__(self, sql: Sql) -> None:
        super().__init__(sql)
        self._sweep: tuple[int, int, float] | None = None
        self._floor = self._floor_after_sweep = 0
        self._candidate: tuple[int, int] | None = None
        self._started_over_at = monotonic()

    async def relay(self) -> tuple[list[int], bool]:
        if self._sweep is None and monotonic() - self._started_over_at > _START_OVER_EVERY:
            self._floor = self._floor_after_sweep = 0
            self._candidate, self._started_over_at = None, monotonic()
        after, horizon, began = self._sweep or (self._floor, None, None)
        [(fed, moved, reached, horizon, began, oldest_running, own)] = await self._sql.read(
            "SELECT * FROM recado.relay(:after, :horizon, :began, :limit)",
            after=after,
            horizon=horizon,
            began=began,
            limit=RELAY_BATCH,
        )
        if self._sweep is None:
            if self._candidate is not None and oldest_running > self._candidate[1]:
                self._floor_after_sweep, self._candidate = self._candidate[0], None
            if self._candidate is None and own is not None:
                self._candidate = horizon, own
        swept_far = self._sweep is not None
        self._sweep = (reached, horizon, began) if moved == RELAY_BATCH else None
        if self._sweep is None:
            self._floor = max(self._floor, self._floor_after_sweep)
        return fed, swept_far or self._sweep is not None

    async def claim(self, claim: Claim) -> list[Claimed]:
        rows = await self._sql.read(
            """SELECT * FROM recado.claim(
                   :owner, :epoch, :subscription, :patterns, :limit, :max_bytes, :at, :id)""",
            owner=claim.owner,
            epoch=claim.epoch,
            subscription=claim.subscription,
            patterns=claim.patterns,
            limit=claim.limit,
            max_bytes=claim.max_bytes,
            at=claim.after[0],
            id=claim.after[1],
        )
        return list(starmap(Claimed, rows))
