"""`--processes N`: keeping several workers alive, and stopping them together."""

import asyncio
import logging
import os
import signal
from contextlib import suppress
from time import monotonic

PARENT_PIPE = "RECADO_PARENT_PIPE"
CANNOT_START = 78  # EX_CONFIG: tells a refusal to start from a crash, which a restart may cure

log = logging.getLogger("recado")

_KILL_AFTER_GRACE = 5.0


async def supervise(command: list[str], processes: int, grace: float) -> int:
    """Returns the exit status: 0 if every worker's was."""
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    pipe, _kept_open = os.pipe()

    async def keep_one_running() -> int:
        first = True
        while True:
            started = monotonic()
            status = await _run_until_stopped(command, pipe, stopping, grace)
            if status == 0 and "--drain" in command:
                return 0
            if stopping.is_set():
                return 0 if status == -signal.SIGTERM else status
            if first and status == CANNOT_START:
                stopping.set()  # the others have the same settings
                return status
            first = False
            log.error("A worker ended with status %d. Starting another.", status)
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), max(0.0, started + 1 - monotonic()))
                return 0

    statuses = await asyncio.gather(*(keep_one_running() for _ in range(processes)))
    return int(any(statuses))


async def _run_until_stopped(
    command: list[str], pipe: int, stopping: asyncio.Event, grace: float
) -> int:
    environment = {**os.environ, PARENT_PIPE: str(pipe)}
    process = await asyncio.create_subprocess_exec(*command, env=environment, pass_fds=[pipe])
    ended, stop = asyncio.ensure_future(process.wait()), asyncio.ensure_future(stopping.wait())
    await asyncio.wait([ended, stop], return_when=asyncio.FIRST_COMPLETED)
    stop.cancel()
    with suppress(ProcessLookupError):
        process.terminate()
        await asyncio.wait([ended], timeout=grace + _KILL_AFTER_GRACE)
        process.kill()
    return await ended
