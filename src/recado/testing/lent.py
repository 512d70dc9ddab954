"""The test's connection as a handler gets it: as unable to end the transaction as a worker's."""

from typing import Any

from recado.handles.rules import Guard, script_refused

_TAKE_SQL = ("execute", "fetch", "fetchrow", "fetchval", "prepare")


class _Guarded:
    """Stands in for a connection or a cursor, and passes for one under `isinstance`."""

    _target: Any
    _guard: Guard
    connection: "Lent"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._target, name)
        if name not in (*_TAKE_SQL, "cursor"):
            return attribute

        def guarded(*args: Any, **options: Any) -> Any:
            if args and isinstance(args[0], str):
                self._guard.inspect(args[0])
            result = attribute(*args, **options)
            is_cursor = hasattr(result, "fetchone")
            return _Cursor(result, self._guard, self.connection) if is_cursor else result

        return guarded

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def executescript(self, script: str) -> None:
        raise script_refused()


class Lent(_Guarded):
    _blocking: bool

    def __init__(self, connection: Any, guard: Guard, *, blocking: bool) -> None:
        vars(self).update(_target=connection, _guard=guard, _blocking=blocking, connection=self)

    def __enter__(self) -> "Lent":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.rollback()

    def commit(self) -> Any:
        return None if self._blocking else _nothing()

    def rollback(self) -> Any:
        self._guard.rolled_back()
        return self.commit()

    close = rollback


class _Cursor(_Guarded):
    def __init__(self, cursor: Any, guard: Guard, connection: Lent) -> None:
        vars(self).update(_target=cursor, _guard=guard, connection=connection)

    def __iter__(self) -> Any:
        return iter(self._target)

    def __next__(self) -> Any:
        return next(self._target)

    def __aiter__(self) -> Any:
        return aiter(self._target)

    def __enter__(self) -> "_Cursor":
        return self

    def __exit__(self, *exception: object) -> None:
        self._target.close()

    async def __aenter__(self) -> "_Cursor":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._target.close()


async def _nothing() -> None:
    pass
