"""Each schedule's place: the time up to which its ticks are settled."""

from recado.stores.shared.sql import Sql


class Schedules:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    async def positions(self, service: str, names: list[str]) -> tuple[float, dict[str, float]]:
        rows = await self._sql.read(
            "SELECT name, reached, :now FROM recado.schedules WHERE service = :service",
            service=service,
        )
        positions = {name: reached for name, reached, _ in rows}
        if new := sorted(set(names) - set(positions)):
            sql = """INSERT INTO recado.schedules (service, name, reached)
                     VALUES (:service, :name, :now) ON CONFLICT DO NOTHING"""
            await self._sql.atomically(*((sql, {"service": service, "name": n}) for n in new))
            return await self.positions(service, names)
        return rows[0][2], positions

    async def advance(
        self, service: str, name: str, last: float, reached: float, insertion: tuple[str, str]
    ) -> None:
        async with self._sql.transaction():
            if await self._sql.write(
                """UPDATE recado.schedules SET reached = :reached
                   WHERE service = :service AND name = :name AND reached = :last RETURNING 1""",
                service=service,
                name=name,
                last=last,
                reached=reached,
            ):
                statement, messages = insertion
                await self._sql.write(statement.format(":messages"), messages=messages)
