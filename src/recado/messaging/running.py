"""`bus.running()`: a worker for the length of a block."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from recado.messaging.worker import Worker

if TYPE_CHECKING:
    from recado.messaging.bus import Bus


class Running:
    """Under `async with`, async handlers run on the caller's loop; under `with`, on a new one."""

    _worker: Worker

    def __init__(self, bus: "Bus", only: list[str], grace: float) -> None:
        self._bus = bus
        self._only = only
        self._grace = grace

    async def __aenter__(self) -> None:
        self._worker = Worker(self._bus, self._only)
        await self._worker.start()

    async def __aexit__(self, *exception: object) -> None:
        await self._worker.stop(self._grace)

    def __enter__(self) -> None:
        started: Future[None] = Future()
        self._leave: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._host(started)), name="recado", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self._leave.set_result(None)
            raise

    def __exit__(self, *exception: object) -> None:
        self._leave.set_result(None)
        self._thread.join()

    def _block_until_drained(self) -> None:
        asyncio.run_coroutine_threadsafe(self._worker.drained(), self._worker.loop).result()

    async def _host(self, started: Future[None]) -> None:
        try:
            await self.__aenter__()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        with suppress(asyncio.CancelledError):
            await asyncio.wrap_future(self._leave)
        await self.__aexit__()
