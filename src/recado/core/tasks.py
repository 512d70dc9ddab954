"""A group of background tasks that fails as one."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any


class Tasks:
    """Unlike asyncio's own group, it need not wait for a task that ignores cancellation."""

    def __init__(self, on_failure: Callable[[BaseException], object]) -> None:
        self.loop = asyncio.get_running_loop()
        self._on_failure = on_failure
        self._failure: asyncio.Future[BaseException] = self.loop.create_future()
        self._all: set[asyncio.Task[Any]] = set()
        self._services: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that ends by itself."""
        task = self.loop.create_task(coroutine)
        self._all.add(task)
        task.add_done_callback(self._ended)
        return task

    def serve(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that runs until `stop`."""
        task = self.spawn(coroutine)
        self._services.add(task)
        return task

    def call_soon(self, callback: Callable[..., object], *arguments: object) -> None:
        """Safe from any thread, even once the loop has closed."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback, *arguments)

    async def until(self, condition: Callable[[], object]) -> None:
        pause = 0.0005
        while not condition():
            if self._failure.done():
                raise self._failure.result()
            await asyncio.sleep(pause)
            pause = min(0.01, pause * 1.5)

    async def failure(self) -> None:
        """Wait for a task to fail, and raise its error."""
        raise await asyncio.shield(self._failure)

    async def stop(self) -> None:
        for task in self._services:
            task.cancel()
        if self._all:
            await asyncio.wait(self._all, timeout=1)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._all.discard(task)
        self._services.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)
            self._on_failure(error)
