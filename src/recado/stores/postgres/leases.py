"""Leases on PostgreSQL: taking over also ends the lapsed worker's sessions."""

from recado.messaging.store import session_prefix
from recado.stores.shared.leases import Leases, WorkerRow
from recado.stores.shared.sql import Sql

_END = """
    SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()"""


class PostgresLeases(Leases):
    def __init__(self, sql: Sql, pooled: bool) -> None:
        super().__init__(sql)
        self._pooled = pooled

    async def end_sessions(self, names: list[str]) -> None:
        # Behind a pooler, an idle session only bears the name of whoever used it last.
        await self._sql.write(
            f"{_END} AND application_name IN :names AND (NOT :pooled OR state <> 'idle')",
            names=names,
            pooled=self._pooled,
        )

    async def _silence(self, worker: WorkerRow) -> bool:
        # After a restart, a worker gets a whole lease to come back in.
        [(overdue,)] = await self._sql.read(
            """SELECT bool_and(date_part('epoch', pg_postmaster_start_time()) + lease < :now)
               FROM recado.workers WHERE id = :id""",
            id=worker.id,
        )
        if overdue:
            # A frozen worker's open transactions would block those that redo their work.
            await self._sql.write(
                f"{_END} AND starts_with(application_name, :prefix) AND state <> 'idle'",
                prefix=session_prefix(worker.name),
            )
        return bool(overdue)
