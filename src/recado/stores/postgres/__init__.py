"""PostgreSQL. Publishing needs no driver but the application's own, so psycopg loads late."""

import math
from collections.abc import Callable
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from recado.core.database import Database
from recado.core.extras import load
from recado.stores.postgres.transactions import PostgresTransactions, sqlstate

if TYPE_CHECKING:
    from recado.stores.shared.session import Session

# A transaction that notifies holds a cluster-wide lock through its commit, so few of them do.
_HINT_EVERY = 0.05
_hinted_at: dict[str, float] = {}


class PostgresStore:
    blocking = False
    writers: int | None = None
    poll_interval = 0.25

    def __init__(self, database: Database) -> None:
        self.database = database

    @cached_property
    def transactions(self) -> PostgresTransactions:
        return PostgresTransactions(self.database)

    def insertion(self) -> str:
        now, location = monotonic(), self.database.location
        if now - _hinted_at.get(location, -math.inf) < _HINT_EVERY:
            return "SELECT recado.publish({}, false)"
        _hinted_at[location] = now
        return "SELECT recado.publish({}, true)"

    def lacks_schema(self, error: BaseException) -> bool:
        return (
            sqlstate(error) in ("3F000", "42883", "42P01")
            and "recado" in str(error).partition("\n")[0]
        )

    async def connect(self, name: str, *, blocking: bool, create: bool = False) -> "Session":
        from recado.stores.postgres.inbox import PostgresInbox
        from recado.stores.postgres.leases import PostgresLeases
        from recado.stores.postgres.schema import PostgresSchema
        from recado.stores.shared.session import Session

        sql = await load(f"{__name__}.sql:connect")(self.database, name, blocking=blocking)
        self.transactions.pooled = sql.pooled
        return Session(
            sql, PostgresSchema(sql), PostgresLeases(sql, sql.pooled), PostgresInbox(sql)
        )

    async def listen(self, at: Database, name: str, wake: Callable[[], None]) -> None:
        await load(f"{__name__}.sql:listen")(at, name, wake)
