"""`decisions` for PostgreSQL, apart because it needs psycopg."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from recado.stores.postgres.sql import PostgresSql


class JoinedPostgres(PostgresSql):
    """The store's SQL, locks included, within a transaction that Django has begun."""

    def __init__(self, driver: Any, *, outermost: bool) -> None:
        super().__init__(driver)
        self._socket.close()  # its copy, for severing, which nobody does here
        self._in_transaction = True
        self._outermost = outermost

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        if self._outermost:  # what follows a lock must see what committed during the wait
            await self.script("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        yield
