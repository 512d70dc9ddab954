"""Transactions for the drivers that can send several statements to PostgreSQL in one trip."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from recado.handles.rules import Guard
from recado.messaging.handle import Handle


class ChainingHandle(Handle):
    """The done mark, COMMIT and the next BEGIN travel together."""

    dialects = ("postgresql",)

    def __init__(self, connection: Any, send: Callable[[str], Awaitable[Any]]) -> None:
        self._connection = connection
        self._send = send
        """Runs recado's own SQL, past the guard."""
        connection.guard = Guard()

    @abstractmethod
    def _in_transaction(self) -> bool: ...

    @property
    def driver(self) -> Any:
        return self._connection

    async def begin(self) -> None:
        self._connection.guard.spoilt = None
        if not self.chained:
            await self._send("BEGIN")
        self.chained = False

    async def commit(self, last: str, value: str = "", *, chain: bool = False) -> None:
        self._connection.guard.before_commit(in_transaction=self._in_transaction())
        await self._send(last.format(f"'{value}'") + ("; COMMIT; BEGIN" if chain else "; COMMIT"))
        self.chained = chain

    async def rollback(self) -> None:
        self.chained = False
        await self._send("ROLLBACK")
