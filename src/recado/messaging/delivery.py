"""A delivery: one call of a handler, and the transaction that marks its messages done.

It is one coroutine for both kinds of handler. The event loop awaits it; a plain def's thread
drives it, over handles that block instead of suspending.
"""

import inspect
import math
from time import monotonic
from typing import TYPE_CHECKING, Any

from recado.core.encoding import EncodingError
from recado.errors import PermanentError, Timeout, TransactionError
from recado.messaging.handle import SUPPORTED, Handle
from recado.messaging.job import Job
from recado.messaging.message import Message
from recado.messaging.outbox import cause
from recado.messaging.records import Claimed
from recado.messaging.store import Contention, LeaseLost
from recado.messaging.subscription import Route

if TYPE_CHECKING:
    from recado.messaging.slot import Slot


class Delivery:
    committed = False
    """The done mark is in the database."""
    unreachable = False
    """No transaction could be begun, which is no fault of the message."""
    disconnected = False
    contention: Contention = "wait"
    _handle: Handle | None = None
    _broke: BaseException | None = None
    _over = False

    def __init__(
        self, slot: "Slot", job: Job, rows: list[Claimed], route: Route, now: float
    ) -> None:
        self._slot = slot
        self._job = job
        self.rows = rows
        self.route = route
        self.handler = route.handler
        self.deadline = now + route.timeout

    @property
    def subscription_uid(self) -> str:
        return self._slot.consumer.uid

    async def run(self) -> BaseException | None:
        """Call the handler, and return what went wrong, if anything."""
        handler, rows = self.handler, self.rows
        try:
            if handler.batch:
                events: Any = [self._decode(row) for row in rows]
                message: Any = handler.wants_message and [Message(row, self) for row in rows]
            else:
                events = self._decode(rows[0])
                message = handler.wants_message and Message(rows[0], self)
            cause.set(rows[0] if len(rows) == 1 else None)
            db = None
            if handler.handle is not None:
                db = await self._begin(handler.handle, handler.db_annotation)

            result = handler.call(events, message, db)
            if not handler.blocking:
                await result
            elif result is not None and inspect.isawaitable(result):
                getattr(result, "close", bool)()
                raise PermanentError(
                    f"{handler.name} is a plain def that returned something to await, so its work "
                    "never ran. Make it, and any decorator around it, an async def."
                )

            if db is not None:
                await self._commit(chain=self._slot.has_more(self._job, len(rows)))
            elif self._handle is not None:
                raise TransactionError("The handler returned inside message.transaction().")
            # A handler that swallowed the failure of its transaction has not done its work.
            return self._broke
        except BaseException as error:
            if self._handle is not None and not isinstance(error, GeneratorExit):
                await self._roll_back()
            return error
        finally:
            self._over = True

    def timeout(self) -> Timeout:
        return Timeout(f"{self.handler.name} ran past its time limit of {self.route.timeout:g} s.")

    async def begin_block(self, annotation: Any) -> Any:
        """Enter `message.transaction(annotation)`."""
        if self._over or self.committed or self._handle is not None:
            raise TransactionError(
                "A delivery commits one transaction, before its handler returns. Take `db` or "
                "enter message.transaction() once, not both."
            )
        kind = self.handler.handle_of(annotation)
        if kind is None:
            raise TransactionError(f"message.transaction() takes the class of {SUPPORTED}.")
        self._broke = None
        try:
            return await self._begin(kind, annotation)
        except BaseException as error:
            self._broke = error
            await self.end_block(error)
            raise

    async def end_block(self, error: BaseException | None) -> None:
        try:
            if error is None:
                await self._commit(chain=False)
        except BaseException as failure:
            self._broke = failure
            raise
        finally:
            if self._handle is not None:
                await self._roll_back()
            if self.disconnected:
                self._broke = self._broke or error
            await self._slot.connection.give_back()

    def _decode(self, row: Claimed) -> Any:
        event = self.handler.events.get(row.topic)
        try:
            return event and event.codec.decode(row.payload)
        except EncodingError as error:
            name = event and event.cls.__name__
            raise PermanentError(f"The payload does not fit {name}: {error}") from None

    async def _begin(self, kind: type[Handle], annotation: Any) -> Any:
        slot = self._slot
        # Waiting for a connection or for the write lock is not the handler's time.
        time_left, self.deadline = self.deadline - monotonic(), math.inf
        if len(self.rows) > 1:
            self.contention = slot.consumer.contention()
        try:
            handle = self._handle = await slot.connection.borrow(kind)
            await slot.transactions.begin(handle, self._job.owner, self._ids(), self.contention)
        except Exception:
            self.unreachable = True
            raise
        finally:
            self.deadline = monotonic() + time_left
        self.unreachable = self.disconnected = False
        self._check_still_wanted()
        return handle.lend(annotation)

    async def _commit(self, *, chain: bool) -> None:
        assert self._handle is not None
        self._check_still_wanted()
        if monotonic() > self.deadline:  # a handler that blocks the loop cannot be stopped sooner
            raise self.timeout()
        await self._slot.transactions.commit(
            self._handle, self._job.owner, self._ids(), chain=chain
        )
        self._handle, self.committed = None, True

    async def _roll_back(self) -> None:
        self._handle = None
        self.disconnected = not await self._slot.connection.roll_back()

    def _ids(self) -> list[int]:
        # Earlier messages of the job go with it: after a crash they must not run again, later.
        return self._job.finished + [row.id for row in self.rows]

    def _check_still_wanted(self) -> None:
        if self._slot.abandoned:
            raise LeaseLost("This attempt ran out of time, or its worker has stopped.")
