"""Leases on SQLite: the time of an empty file beside the database.

Renewing a row would need the write lock, which a handler may hold for longer than any lease.
"""

import os
from pathlib import Path

from recado.stores.shared.leases import Leases
from recado.stores.shared.sql import Sql


class SqliteLeases(Leases):
    def __init__(self, sql: Sql, path: str) -> None:
        super().__init__(sql)
        self._path = os.path.realpath(path)

    async def renew(self, owner: int) -> bool:
        try:
            os.utime(self._file(owner))
        except FileNotFoundError:
            return False
        return True

    def _started(self, owner: int) -> None:
        self._file(owner).touch()

    def _ended(self, owner: int) -> None:
        self._file(owner).unlink(missing_ok=True)

    def _expiry(self, owner: int, lease: float, recorded: float) -> float:
        try:
            return self._file(owner).stat().st_mtime + lease
        except FileNotFoundError:
            return 0.0

    def _file(self, owner: int) -> Path:
        return Path(f"{self._path}-lease-{owner}")
