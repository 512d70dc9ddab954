"""procrastinate, at least once, with the fastest settings found."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict

from procrastinate import App, PsycopgConnector
from psycopg_pool import AsyncConnectionPool

QUEUE = "procrastinate_jobs"

# A worker fetches one job at a time, so four in the process beat one of any concurrency.
WORKERS = 4
CONCURRENCY = 4
THREADS = WORKERS * CONCURRENCY


async def install(url):
    async with App(connector=PsycopgConnector(conninfo=url)).open_async() as app:
        await app.schema_manager.apply_schema_async()


@asynccontextmanager
async def publisher(url):
    async def publish(events):
        await app.configure_task("bench").batch_defer_async(*map(asdict, events))

    async with App(connector=PsycopgConnector(conninfo=url)).open_async() as app:
        yield publish


def session(url, seen):
    from sqlalchemy import create_engine, make_url
    from sqlalchemy.orm import Session

    from ..models.sqlalchemy import Effect

    # At least once needs no transaction around a single INSERT, which saves two round trips.
    engine = create_engine(
        make_url(url).set(drivername="postgresql+psycopg"),
        pool_size=THREADS,
        isolation_level="AUTOCOMMIT",
    )

    def handle(id, key, note):
        with Session(engine) as db, db.begin():
            db.add(Effect(id=id, note=note))
        seen(id)

    return handle


def django(url, seen):
    from ..models.django import configure, effect_model

    # Without procrastinate's Django app, which checks the connection before and after each job.
    configure(url)
    effects = effect_model().objects

    def handle(id, key, note):
        effects.create(id=id, note=note)
        seen(id)

    return handle


async def prepare(trial, url, seen):
    app = App(connector=PsycopgConnector())
    app.task(name="bench")({"session": session, "django": django}[trial.work](url, seen))
    return _worker(app, url)


@asynccontextmanager
async def _worker(app, url):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    # Its own pool tests each connection before use and wraps each query in a transaction, and
    # is about a third slower.
    pool = AsyncConnectionPool(url, min_size=8, open=False, kwargs={"autocommit": True})
    settings = {
        "concurrency": CONCURRENCY,
        "delete_jobs": "always",  # as fast as keeping them
        "listen_notify": False,  # a backlog needs no wake-ups
        "install_signal_handlers": False,
    }
    async with pool, app.open_async(pool):
        tasks = [asyncio.create_task(app.run_worker_async(**settings)) for _ in range(WORKERS)]
        yield
        for task in tasks:
            task.cancel()  # its graceful stop
        await asyncio.wait(tasks)
