"""A slot: one unit of a subscription's concurrency. It takes jobs and delivers their messages.

A slot is a task, with a thread for plain defs. When a handler overruns, its slot is abandoned and
another takes its place, since neither a thread nor a stubborn coroutine can be made to stop.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from recado.core.coroutines import drive, in_context
from recado.core.threads import CallThread
from recado.errors import RetryLater, Timeout
from recado.messaging.borrowing import Borrowed
from recado.messaging.delivery import Delivery
from recado.messaging.job import Job
from recado.messaging.records import Claimed
from recado.messaging.store import LeaseLost
from recado.messaging.subscription import Route

if TYPE_CHECKING:
    from recado.messaging.consumer import Consumer

log = logging.getLogger("recado")

_YIELD_EVERY = 0.001  # handlers that never suspend must not keep the loop from claiming more
_JOB_LIMIT = 1.0  # past this, the rest of a run goes back, and what is finished gets its mark


class Slot:
    def __init__(self, consumer: "Consumer") -> None:
        self.consumer = consumer
        self._worker = consumer.worker
        self.transactions = self._worker.store.transactions
        self.connection = Borrowed(self._worker, consumer.name)
        self.abandoned = False
        self.thread: CallThread | None = None
        self._job: Job | None = None
        self._delivery: Delivery | None = None
        self._handover = threading.Lock()
        self._called = asyncio.Event()
        self.task = self._worker.spawn(self._serve())

    def call(self) -> None:
        self._called.set()

    def has_more(self, job: Job, delivering: int) -> bool:
        """Whether another message is at hand, to follow on the same connection."""
        at_hand = job.next + delivering < len(job.rows) or self.consumer.buffer
        return bool(at_hand) and not self.connection.overdue()

    def abandon(self) -> Job | None:
        """Stop, and give up the job if it is in a handler's hands, where nothing changes it."""
        with self._handover:
            self.abandoned = True
            job = self._job if self._delivery else None
        self.connection.revoke()
        self.task.cancel()
        return job

    def enforce_time_limit(self) -> bool:
        """Fail a delivery that has overrun, and say whether there was one."""
        if not (seized := self._seize(lambda delivery: monotonic() >= delivery.deadline)):
            return False
        job, delivery = seized
        if len(delivery.rows) > 1 and not delivery.committed:
            job.size, job.stuck = 1, True
        else:
            self._conclude(job, delivery, delivery.timeout())
        self.consumer.resume(job)
        return True

    def overrun(self) -> tuple[float, str] | None:
        """From any thread: how far past its limit the handler is, and its session's name."""
        delivery, permit = self._delivery, self.connection.permit
        if delivery is None or self.abandoned or (late := monotonic() - delivery.deadline) <= 0:
            return None
        handle = permit.handle if permit else None
        return late, handle.name if handle else ""

    def cut_off(self) -> bool:
        """Give up a delivery that holds a connection, as an outage. Says whether there was one."""
        if not (seized := self._seize(lambda _: self.connection.permit is not None)):
            return False
        job, delivery = seized
        delivery.unreachable = True
        self._conclude(job, delivery, ConnectionError("The database has gone silent."))
        self.consumer.resume(job)
        return True

    def _seize(self, condition: Callable[[Delivery], bool]) -> tuple[Job, Delivery] | None:
        with self._handover:
            job, delivery = self._job, self._delivery
            if job is None or delivery is None or not condition(delivery):
                return None
            self.abandoned = True
        self.abandon()
        return job, delivery

    async def _serve(self) -> None:
        blocking = False
        try:
            while not self.abandoned:
                if blocking:
                    self.thread = self.thread or CallThread(f"recado {self.consumer.name}")
                    await self.thread.run(lambda: drive(self._work(blocking=True)))
                else:
                    await self._work(blocking=False)
                # A job is left in hand when its next handler is of the other kind.
                blocking = self._job is not None and not blocking
                if self._job is None and not self.abandoned:
                    self._called.clear()
                    self.consumer.rest(self)
                    await self._called.wait()
        finally:
            if self.thread is not None:
                self.thread.stop()

    async def _work(self, *, blocking: bool) -> None:
        consumer, worker, connection = self.consumer, self._worker, self.connection
        now = yielded_at = monotonic()
        try:
            while not self.abandoned and (job := self._job or consumer.take()):
                self._job = job
                job.started_at = job.started_at or now
                if job.next == len(job.rows) or not self._may_continue(job, now):
                    self._report(job, now)
                    continue
                route = consumer.routes[job.rows[job.next].topic]
                if route.handler.blocking is not blocking:
                    return
                if connection.permit is not None and (
                    connection.permit.kind is not route.handler.handle or connection.overdue()
                ):
                    await connection.give_back()

                rows = self._batch(job, route) if route.batch > 1 else [job.rows[job.next]]
                delivery = self._delivery = Delivery(self, job, rows, route, now)
                error = await in_context(worker.context.copy(), delivery.run())
                with self._handover:
                    if self.abandoned:
                        return
                    self._delivery = None
                if not blocking and self.task.cancelling():
                    self.task.uncancel()  # the handler's own doing, which its failure records
                self._conclude(job, delivery, error)

                now = monotonic()
                if job.next == len(job.rows):
                    self._report(job, now)
                if not blocking and connection.permit is None and now - yielded_at > _YIELD_EVERY:
                    await asyncio.sleep(0)
                    now = yielded_at = monotonic()
        finally:
            await connection.give_back()

    def _may_continue(self, job: Job, now: float) -> bool:
        worker = self._worker
        if now > worker.lease.valid_until:
            return False  # after a freeze, another worker may have these by now
        if job.next == 0:
            return True
        return not worker.paused and (now - job.started_at < _JOB_LIMIT or self.consumer.batch > 1)

    def _batch(self, job: Job, route: Route) -> list[Claimed]:
        rows = job.rows[job.next : job.next + min(job.size, route.batch)]
        routes = self.consumer.routes
        others = (index for index, row in enumerate(rows) if routes[row.topic] is not route)
        return rows[: next(others, None)]

    def _report(self, job: Job, now: float) -> None:
        job.seconds = now - job.started_at
        self._job = None
        self.consumer.report(job)

    def _conclude(self, job: Job, delivery: Delivery, error: BaseException | None) -> None:
        rows = delivery.rows
        if delivery.committed:
            job.finished.clear()
            if error is not None:
                name = delivery.handler.name
                log.error(
                    "%s failed after it committed; its message is done.", name, exc_info=error
                )
        elif error is None:
            job.finished += [row.id for row in rows]
        else:
            self._fail(job, delivery, error)
            return
        job.next += len(rows)
        if job.size < delivery.route.batch and not job.stuck:
            job.size *= 2

    def _fail(self, job: Job, delivery: Delivery, error: BaseException) -> None:
        rows, judge = delivery.rows, self.consumer.judge
        if isinstance(error, LeaseLost):
            job.give_up()
        elif delivery.unreachable or (
            delivery.disconnected
            and not isinstance(error, Timeout)
            and judge.excuses_disconnection(rows[0])
        ):
            job.fail(job.rows[job.next :], lambda row: judge.outage(row, error))
        elif delivery.contention == "back out" and self.transactions.contended(error):
            self.consumer.take_turns()
        elif len(rows) > 1 and not isinstance(error, RetryLater):
            job.size = len(rows) // 2
        else:
            job.fail(rows, lambda row: judge.failure(row, error, delivery.route.redeliver))
