"""A worker's lease on all that it has claimed.

It is renewed from its own thread and connection, so no handler can make it lapse: not by using
every connection, nor by blocking the event loop.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from recado.errors import DatabaseUnavailable
from recado.messaging.channel import Channel


class Lease:
    def __init__(self, seconds: float, channel: Channel, on_lost: Callable[[int], object]) -> None:
        self.seconds = seconds
        self.owner = 0
        self.epoch = 0
        self.valid_until = 0.0
        """Until when, by this process's clock, nobody can have taken over."""
        self._channel = channel
        self._on_lost = on_lost
        self._loop = asyncio.new_event_loop()
        self._renewals = self._loop.create_task(self._keep_renewing())
        self._thread = threading.Thread(target=self._serve, name="recado lease", daemon=True)
        self._thread.start()

    def granted(self, owner: int, asked_at: float) -> None:
        self.owner, self.valid_until = owner, asked_at + self.seconds

    def stop(self) -> None:
        self._channel.sever()
        self._loop.call_soon_threadsafe(self._renewals.cancel)

    def join(self) -> None:
        self._thread.join(timeout=2)

    def _serve(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._renewals)
        self._loop.run_until_complete(self._channel.close())
        self._loop.close()

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(self.seconds / 4)
            while self.owner and not await self._renew(self.owner):
                pass

    async def _renew(self, owner: int) -> bool:
        """Whether the database answered."""
        asked_at = monotonic()
        try:
            kept = await self._channel.run(lambda session: session.leases.renew(owner))
        except DatabaseUnavailable:
            return False
        if not kept:
            self._on_lost(owner)
        elif owner == self.owner:
            self.valid_until = asked_at + self.seconds
        return True
