"""A delivery's transaction as a savepoint on the test's connection."""

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from recado.errors import ConfigurationError
from recado.handles.rules import Guard
from recado.messaging.delivery import Delivery
from recado.messaging.handle import Handle
from recado.stores.postgres.transactions import setting_locally

if TYPE_CHECKING:
    from recado.testing.stage import Stage


class Crash(BaseException):
    """Stands for the worker dying just before a commit."""


class SavepointLender:
    revoked = False

    def __init__(self, stage: "Stage", subscription_uid: str, *, crash: bool) -> None:
        self.subscription_uid = subscription_uid
        self.dialect = stage.guest.dialect
        self._guest = stage.guest
        self._sql = stage.session.sql
        self._crash = crash
        self._savepoint = AsyncExitStack()
        self._settings_before: dict[str, str | None] = {}

    async def begin(self, kind: type[Handle], delivery: Delivery) -> None:
        if not self._guest.can_lend(kind):
            raise ConfigurationError(
                f"{delivery.handler.name} asks for a kind of handle that cannot share the test's "
                f"{type(self._guest.db).__name__}. Give the kit a connection of the same kind."
            )
        self._kind, self._guard = kind, Guard()
        await self._guest.run(self._savepoint.enter_async_context(self._guest.savepoint()))

    async def set_local(self, settings: dict[str, str]) -> None:
        if self.dialect == "postgresql":
            for name in settings:
                [(self._settings_before[name],)] = await self._guest.run(
                    self._sql.read("SELECT current_setting(:name, true)", name=name)
                )
            await self._guest.run(self._guest.query(setting_locally(settings)))

    def lend(self, annotation: Any) -> Any:
        return self._guest.lend(self._kind, annotation, self._guard)

    async def commit(self, delivery: Delivery, *, last: bool) -> None:
        await self._guest.run(self._commit(delivery))

    async def roll_back(self) -> bool:
        undo = Crash()
        await self._guest.run(self._savepoint.__aexit__(Crash, undo, None))
        return True

    async def give_back(self) -> None:
        pass

    async def _commit(self, delivery: Delivery) -> None:
        query = self._guest.query
        self._guest.flush_lent()
        self._guard.before_commit()
        if self._crash:
            raise Crash
        if self.dialect == "postgresql":
            # Deferred constraints are checked as a commit would, and then deferred again.
            await query("SAVEPOINT recado_check")
            await query("SET CONSTRAINTS ALL IMMEDIATE")
            await query("ROLLBACK TO recado_check")
            if self._settings_before:  # a released savepoint would keep them for the test
                await query(setting_locally(self._settings_before))
        await self._sql.atomically(self._sql.remove(delivery.job.owner, delivery.ids()))
        self._guest.commit_lent()
        await self._savepoint.aclose()
