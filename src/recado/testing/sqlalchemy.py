"""A test's SQLAlchemy Session or Connection, blocking or async."""

from collections.abc import AsyncIterator, Coroutine
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar, cast

from sqlalchemy import Connection, event
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util import greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from recado.core.coroutines import drive
from recado.errors import ConfigurationError
from recado.handles.rules import Guard
from recado.handles.sqlalchemy import SqlAlchemyHandle
from recado.handles.sqlalchemy_sealing import close_session, open_session, session_maker
from recado.messaging.handle import Handle
from recado.testing.guests import Guest
from recado.testing.lent import Lent

T = TypeVar("T")


class SqlAlchemyGuest(Guest):
    """It works on the blocking objects underneath, so an async test can run plain defs too."""

    _lent: Session | None = None
    _connection: Connection

    @property
    def _own(self) -> Session | Connection:
        db = self.db() if isinstance(self.db, scoped_session | async_scoped_session) else self.db
        own = getattr(db, "sync_session", None) or getattr(db, "sync_connection", db)
        return cast(Session | Connection, own)

    @property
    def driver(self) -> Any:
        return self._connection.connection.driver_connection

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self.blocking or in_greenlet():
            return await work
        return await greenlet_spawn(drive, work)

    async def query(self, sql: str, parameters: Any = None) -> list[Any]:
        own = self._own
        self._connection = own.connection() if isinstance(own, Session) else own
        if (found := self._connection.dialect.name) != self.dialect:
            raise ConfigurationError(f"The bus is on {self.dialect}, but the test is on {found}.")
        result = self._connection.exec_driver_sql(
            sql, parameters or None, {"no_parameters": not parameters}
        )
        return [tuple(row) for row in result] if result.returns_rows else []

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        with self._connection.begin_nested(), ExitStack() as self._seals:
            try:
                yield
            finally:
                session, self._lent = self._lent, None
                if session is not None:
                    close_session(session)

    def can_lend(self, kind: type[Handle]) -> bool:
        return kind is SqlAlchemyHandle or super().can_lend(kind)

    def lend(self, kind: type[Handle], annotation: Any, guard: Guard) -> Any:
        def note_rollback(session: Session, transaction: Any) -> None:
            if transaction.parent is None:
                guard.rolled_back()

        if not issubclass(kind, SqlAlchemyHandle):
            return super().lend(kind, annotation, guard)
        self._seal(guard)
        bind: Any = self._connection
        if not kind.blocking:
            bind = AsyncConnection._retrieve_proxy_for_target(self._connection)
        if issubclass(annotation, Connection | AsyncConnection):
            return bind
        maker = session_maker(self.database, blocking=kind.blocking)
        base = Session if kind.blocking else AsyncSession
        session = open_session(maker, annotation, base, bind, "create_savepoint")
        self._lent = getattr(session, "sync_session", session)
        event.listen(self._lent, "after_soft_rollback", note_rollback)
        return session

    def _seal(self, guard: Guard) -> None:
        """Until the savepoint ends, nothing can end the test's transaction through SQLAlchemy."""

        def inspect(connection: object, cursor: object, sql: str, *rest: object) -> None:
            guard.inspect(sql)

        connection = self._connection
        transaction = Lent(connection.get_transaction(), guard, blocking=True)
        overrides = {
            "commit": transaction.commit,
            "rollback": transaction.rollback,
            "close": transaction.close,
            "get_transaction": lambda: transaction,
        }
        for name, override in overrides.items():
            setattr(connection, name, override)
            self._seals.callback(delattr, connection, name)
        for name in ("commit", "rollback"):
            setattr(connection.connection, name, overrides[name])
            self._seals.callback(delattr, connection.connection, name)
        self._seals.callback(
            setattr, connection, "_execution_options", connection._execution_options
        )
        event.listen(connection, "before_cursor_execute", inspect)
        self._seals.callback(event.remove, connection, "before_cursor_execute", inspect)

    def flush_lent(self) -> None:
        if self._lent is not None:
            self._lent.flush()

    def commit_lent(self) -> None:
        if self._lent is not None:
            self._lent.commit()

    async def before(self) -> None:
        await self.run(self._flush())

    async def after(self) -> None:
        await self.run(self._forget())

    async def _flush(self) -> None:
        if isinstance(own := self._own, Session):
            own.flush()

    async def _forget(self) -> None:
        """The test's objects must show what handlers have done to their rows."""
        if not isinstance(own := self._own, Session):
            return
        if self.blocking:
            own.expire_all()
            return
        for instance in list(own):  # an async session cannot load an expired attribute by itself
            with suppress(InvalidRequestError):  # a handler has deleted it
                own.refresh(instance)
