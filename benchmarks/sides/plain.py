"""No library: the one-row INSERT that publishing is compared with."""

import time
from contextlib import asynccontextmanager

from ..events import encode
from . import connect_asyncpg

PUBLISHED = "plain"


async def install(url):
    async with connect_asyncpg(url) as db:
        await db.execute("CREATE TABLE plain (id bigserial PRIMARY KEY, payload bytea NOT NULL)")


@asynccontextmanager
async def publisher(url):
    async def publish(events):
        async with db.transaction():
            for event in events:
                await db.execute("INSERT INTO plain (payload) VALUES ($1)", encode(event))
            return time.monotonic()

    async with connect_asyncpg(url) as db:
        yield publish
