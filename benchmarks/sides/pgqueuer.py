"""pgqueuer, at least once, with the fastest settings found."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from ..effects import INSERT
from ..events import decode, encode
from . import connect_asyncpg

QUEUE = "pgqueuer"

# With nothing to wait for, large batches win: a quarter faster than batches of 100.
NO_DB = {"batch_size": 1000}
# Uncapped, it fetches the whole backlog into tasks that queue for a connection: a third slower.
INSERTING = {"batch_size": 100, "max_concurrent_tasks": 300}
# More connections share each flush of the log: a little faster than 16, and 48 adds nothing.
INSERT_CONNECTIONS = 32


async def install(url):
    async with connect_asyncpg(url) as db:
        await Queries(AsyncpgDriver(db)).install()


@asynccontextmanager
async def publisher(url):
    async def publish(events):
        n = len(events)
        async with db.transaction():
            await queries.enqueue(["bench"] * n, [encode(event) for event in events], [0] * n)
            return time.monotonic()

    async with connect_asyncpg(url) as db:
        queries = Queries(AsyncpgDriver(db))
        yield publish


async def prepare(trial, url, seen):
    return _worker(trial, url, seen)


@asynccontextmanager
async def _worker(trial, url, seen):
    # Handing connections round in a queue is a fifth faster than asyncpg's pool, even one with
    # no reset query.
    idle = asyncio.Queue()

    async def no_db(job):
        seen(decode(job.payload).id)

    async def insert(job):
        event = decode(job.payload)
        db = await idle.get()
        await db.execute(INSERT, event.id, event.note)  # autocommit: one round trip
        idle.put_nowait(db)
        seen(event.id)

    async def insert_through_a_pool(job):
        event = decode(job.payload)
        await handlers_pool.execute(INSERT, event.id, event.note)
        seen(event.id)

    async def connect():
        idle.put_nowait(await stack.enter_async_context(connect_asyncpg(url)))

    async with AsyncExitStack() as stack:
        handler, settings = {"no_db": (no_db, NO_DB), "insert": (insert, INSERTING)}[trial.work]
        if trial.stock:
            handler, settings = insert_through_a_pool, {"batch_size": 100}
            pool = asyncpg.create_pool(url, min_size=16, max_size=16, reset=_no_reset)
            handlers_pool = await stack.enter_async_context(pool)
        elif handler is insert:
            await asyncio.gather(*(connect() for _ in range(INSERT_CONNECTIONS)))
        if trial.kind == "latency":
            # For one message at a time, its defaults and a bare connection are quickest.
            driver, settings = (
                AsyncpgDriver(await stack.enter_async_context(connect_asyncpg(url))),
                {},
            )
        else:
            # On a pool, it writes done marks while it fetches the next batch.
            pool = asyncpg.create_pool(url, min_size=4, max_size=4, reset=_no_reset)
            driver = AsyncpgPoolDriver(await stack.enter_async_context(pool))
        manager = QueueManager(Queries(driver))
        manager.entrypoint("bench")(handler)
        no_statistics = timedelta(0)
        task = asyncio.create_task(manager.run(**settings, log_aggregation_interval=no_statistics))
        yield
        manager.shutdown.set()
        await task


async def _no_reset(connection):
    pass
