"""One module for each library under test. Each has what its trials need of:

install(url)              a coroutine that creates the library's tables
publisher(url)            an async context that gives `publish(events)`, which commits them in one
                          transaction and returns the monotonic time just before the commit
prepare(trial, url, seen) a coroutine that returns a worker: an async context that runs it, and
                          on exit stops it gracefully
QUEUE                     the table that a message leaves when its done mark commits
PUBLISHED                 the table that a published message enters
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from types import ModuleType

import asyncpg


def load(name: str) -> ModuleType:
    """Import one side only, so that a worker's memory holds no other library."""
    return import_module(f"{__name__}.{name}")


def sqlite_path(url: str) -> str | None:
    return url.removeprefix("sqlite:///") if url.startswith("sqlite:") else None


@asynccontextmanager
async def connect_asyncpg(url: str) -> AsyncIterator[asyncpg.Connection]:
    db = await asyncpg.connect(url)
    try:
        yield db
    finally:
        await db.close()
