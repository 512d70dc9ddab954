"""A Connection and a Session that a handler can use as usual, but cannot commit or leave."""

from typing import Any

from sqlalchemy import Connection, Engine, RootTransaction, TextClause
from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolResetState

from recado.core.database import Database
from recado.handles.rules import Guard

_RESET = PoolResetState(transaction_was_reset=True, terminate_only=False, asyncio_safe=True)


class _Transaction(RootTransaction):
    """A handler's commit leaves it open, to commit later with the done mark."""

    connection: "SealedConnection"
    _put_off = False

    def commit(self) -> None:
        if self.connection.sealed:
            self._put_off = True
        else:
            super().commit()

    def close(self) -> None:
        # A Session closes what it believes it has just committed.
        if self._put_off:
            self._put_off = False
        else:
            super().close()


class SealedConnection(Connection):
    """It has the engine's settings and events, but no place in its pool.

    It serves many deliveries, and each is a checkout to the application's listeners.
    """

    sealed = False

    def __init__(self, engine: Engine) -> None:
        self.guard = Guard()
        self._pool = engine.pool.recreate()
        proxy: Any = self._pool.connect()
        self.adapter, self.driver = proxy.dbapi_connection, proxy.driver_connection
        self._record = proxy._connection_record
        super().__init__(engine, proxy, _allow_revalidate=False)
        self.detach()
        self.rollback()  # whatever a listener has begun
        self._own_options = self._execution_options
        proxy.commit, proxy.rollback = self._commit_underneath, self._roll_back_underneath

    def check_out(self) -> RootTransaction:
        self.guard.spoilt = None
        self._execution_options = self._own_options  # or one tenant's schema would be the next's
        self._pool.dispatch.checkout(self.adapter, self._record, self.connection)
        transaction = self.begin()
        self.sealed = True
        self.dispatch.engine_connect(self)
        return transaction

    def check_in(self) -> None:
        self._pool.dispatch.reset(self.adapter, self._record, _RESET)
        self._pool.dispatch.checkin(self.adapter, self._record)

    def begin(self) -> RootTransaction:
        return _Transaction(self) if self.get_transaction() is None else super().begin()

    def execute(self, statement: Any, *args: Any, **options: Any) -> Any:
        if isinstance(statement, TextClause):
            self.guard.inspect(statement.text)
        return super().execute(statement, *args, **options)

    def scalar(self, statement: Any, *args: Any, **options: Any) -> Any:
        if isinstance(statement, TextClause):
            self.guard.inspect(statement.text)
        return super().scalar(statement, *args, **options)

    def exec_driver_sql(self, statement: str, *args: Any, **options: Any) -> Any:
        self.guard.inspect(statement)
        return super().exec_driver_sql(statement, *args, **options)

    def _commit_underneath(self) -> None:
        if not self.sealed:
            self.adapter.commit()

    def _roll_back_underneath(self) -> None:
        if self.sealed:
            self.guard.rolled_back()
        self.adapter.rollback()


def session_maker(database: Database, *, blocking: bool) -> Any:
    """The application's own, if it gave one of this kind."""
    return next((m for m in database.sessions if issubclass(m.class_, Session) is blocking), None)


def open_session(maker: Any, annotation: Any, base: type, bind: Any, joining: str) -> Any:
    if maker is not None:
        session = maker(bind=bind, join_transaction_mode=joining)
    else:
        kind = annotation if issubclass(annotation, base) else base
        session = kind(bind, join_transaction_mode=joining, expire_on_commit=False)
    inner = getattr(session, "sync_session", session)
    connection = getattr(bind, "sync_connection", bind)
    # A class that routes to replicas would write outside the transaction.
    inner.get_bind = lambda *args, **options: connection
    inner.close = lambda: None  # `with db:` must not undo the handler's work
    return session


def close_session(session: Session) -> None:
    del session.close
    session.close()
