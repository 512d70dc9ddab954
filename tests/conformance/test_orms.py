"""What is particular to ORMs: pending objects, engines and the thread's connection."""

import pytest
from django.db import models, transaction
from sqlalchemy import create_engine
from sqlalchemy import event as events
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import recado
from tests.conformance.kits import only, settled
from tests.shop import Boom, Ping, attempts


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]


class DjangoEffect(models.Model):
    n = models.IntegerField()

    class Meta:
        app_label = "shop"
        db_table = "effects"


@only("Session")
async def test_objects_that_a_handler_leaves_unflushed_commit_or_fail_with_it(kit):
    @kit.handler(redeliver=attempts(2), concurrency=1)
    async def cook(event, message, db):
        db.add(Effect(n=event.n or None))
        if message.attempt == 1 and event.n == 2:
            raise Boom

    kit.publish(*map(Ping, range(4)))
    await kit.drain()

    assert sorted(kit.effects()) == [1, 2, 3]
    assert [letter["payload"] for letter in kit.dead()] == [{"n": 0}]


@only("Session")
async def test_publish_flushes_the_session(kit):
    async with kit.begin() as db:
        db.add(effect := Effect(n=1))
        await kit.send(db, Ping(1))
        assert effect.id == 1


@only("Session", "Connection")
@pytest.mark.parametrize("isolation", [None, "AUTOCOMMIT"])
async def test_a_bus_on_an_engine_keeps_its_events_and_its_own_transactions(kit, isolation):
    engine, statements = kit.engine(isolation_level=isolation), []
    events.listen(
        engine if kit.blocking else engine.sync_engine,
        "before_cursor_execute",
        lambda connection, cursor, sql, *_: statements.append(sql),
    )
    kit.bus = recado.Bus(engine, service="shop")

    @kit.handler(redeliver=attempts(2))
    async def cook(event, message, db):
        await kit.write(db, message.attempt)
        if message.attempt == 1:
            raise Boom

    kit.publish(Ping(1))
    await kit.drain()

    assert kit.effects() == [2]
    assert sum("effects" in sql for sql in statements) == 2


@only("django")
async def test_djangos_models_and_on_commit_follow_the_handlers_transaction(kit):
    committed = []

    @kit.handler(redeliver=attempts(3))
    async def cook(event, message, db):
        DjangoEffect.objects.create(n=message.attempt)
        transaction.on_commit(lambda: committed.append(kit.effects()))
        if message.attempt == 1:
            raise Boom
        if message.attempt == 2:
            transaction.set_rollback(True)

    kit.publish(Ping(1))
    await kit.drain()

    assert (kit.effects(), committed) == ([3], [[3]])


@only("django")
async def test_when_dead_has_a_transaction_even_if_its_handler_has_none(kit):
    def refund(event: Ping, message: recado.Message):
        DjangoEffect.objects.create(n=message.attempt)
        if message.attempt == 1:
            raise Boom

    @kit.bus.subscribe("payments", atomic=False, when_dead=refund, redeliver=attempts(2))
    def charge(event: Ping):
        raise recado.PermanentError

    kit.publish(Ping(1))
    await kit.drain()

    assert kit.effects() == [2]


@only("django")
async def test_a_hook_cannot_open_djangos_transaction_around_a_delivery(kit):
    @kit.bus.around
    def wrap():
        with transaction.atomic():
            yield

    @kit.bus.subscribe("kitchen", redeliver=attempts(1))
    def cook(event: Ping): ...

    kit.publish(Ping(1))
    await kit.drain()

    assert "set_local" in kit.dead()[0]["error"]


@only("-Session")
async def test_a_flush_event_may_publish(kit):
    async with kit.begin() as db:
        events.listen(db, "after_flush", lambda session, _: kit.bus.publish(session, Ping(1)))
        db.add(Effect(n=1))

    assert (kit.effects(), [message.data for message in kit.messages()]) == ([1], [{"n": 1}])


@only("Session")
async def test_handlers_need_no_place_in_the_applications_pool(kit):
    create = create_engine if kit.blocking else create_async_engine
    engine = create(kit.engine_url, pool_size=1, max_overflow=0, pool_timeout=1)
    kit.bus = recado.Bus(engine, service="shop")

    @kit.handler(redeliver=attempts(1))
    async def cook(event, message, db):
        await kit.write(db, event.n)

    kit.publish(Ping(1))
    async with kit.within(engine.connect()):
        await kit.drain()
    await settled(engine.dispose())

    assert kit.effects() == [1]
