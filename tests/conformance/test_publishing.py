"""A message exists if and only if its transaction committed."""

from contextlib import suppress

import asyncpg
import pytest

import recado
from tests.conformance.kits import only, settled
from tests.shop import Boom, Ping, Placed


def numbers(kit):
    return [message.data["n"] for message in kit.messages()]


async def test_a_message_appears_with_the_commit_and_not_before(kit):
    async with kit.begin() as db:
        await kit.write(db, 1)
        [id] = await kit.send(db, Placed("50% :of $1 'it'?", 1), headers={"tenant": "%s :a"})
        assert kit.operator.status()["outbox"]["pending"] == 0

    [message] = kit.messages()
    assert (message.id, message.headers) == (id, {"tenant": "%s :a"})
    assert message.data == {"order": "50% :of $1 'it'?", "n": 1}
    assert kit.effects() == [1]


async def test_a_rollback_takes_the_message_even_if_publishing_came_first(kit):
    with suppress(Boom):
        async with kit.begin() as db:
            await kit.send(db, Ping(1))
            await kit.write(db, 1)
            raise Boom

    assert numbers(kit) == kit.effects() == []


@only("sqlite3", "psycopg", "Session", "Connection")
async def test_a_transaction_that_the_driver_opens_by_itself_will_do(kit):
    async with kit.open() as db:
        await kit.send(db, Ping(1))
        await kit.rollback(db)
        await kit.send(db, Ping(2))
        await kit.commit(db)
        await kit.send(db, Ping(3))

    assert numbers(kit) == [2]


async def test_a_savepoint_that_is_rolled_back_takes_only_its_own_messages(kit):
    async with kit.begin() as db:
        for n in (1, 2, 3, 4):  # the first savepoint comes before any other statement
            with suppress(Boom):
                async with kit.savepoint(db):
                    await kit.send(db, Ping(n))
                    if n % 2:
                        raise Boom
            await kit.send(db, Ping(10 * n))

    assert numbers(kit) == [10, 2, 20, 30, 4, 40]


async def test_a_first_savepoint_keeps_a_message_and_its_write_together(kit):
    with suppress(Boom):
        async with kit.begin() as db:
            async with kit.savepoint(db):
                await kit.send(db, Ping(1))
                await kit.write(db, 1)
            await kit.send(db, Ping(2))
            raise Boom

    # Python's sqlite3 commits when it releases a savepoint that came first.
    assert numbers(kit) == kit.effects() in ([[]] if kit.postgres else [[], [1]])


async def test_autocommit_is_refused(kit):
    async with kit.open(autocommit=True) as db:
        await kit.write(db, 1)
        with pytest.raises(recado.PublishError, match="autocommit"):
            await kit.send(db, Ping(1))

    assert (numbers(kit), kit.effects()) == ([], [1])


@only("sqlite3", "psycopg", "asyncpg", "Session", "Connection")
async def test_autocommit_with_an_open_transaction_is_accepted(kit):
    async with kit.open(autocommit=True) as db:
        for n, end in ((1, "ROLLBACK"), (2, "COMMIT")):
            await kit.execute(db, "BEGIN")
            await kit.send(db, Ping(n))
            await kit.execute(db, end)

    assert numbers(kit) == [2]


async def test_the_wrong_one_of_publish_and_apublish_names_the_right_one(kit):
    wrong, fix = (kit.bus.apublish, "publish") if kit.blocking else (kit.bus.publish, "apublish")
    async with kit.begin() as db:
        with pytest.raises(recado.PublishError, match=rf"bus\.{fix}\("):
            await settled(wrong(db, Ping(1)))
        await kit.send(db, Ping(2))

    assert numbers(kit) == [2]


async def test_a_missing_schema_says_what_to_run(kit):
    kit.sql("DROP SCHEMA recado CASCADE" if kit.postgres else "DROP TABLE recado_outbox")

    with pytest.raises(recado.SchemaError, match=r"(recado|manage.py) migrate"):
        async with kit.begin() as db:
            await kit.send(db, Ping(1))


async def test_many_events_keep_their_order_and_get_an_id_each(kit):
    async with kit.begin() as db:
        assert await kit.send(db) == []
        ids = await kit.send(db, *map(Ping, range(300)))

    assert len(set(ids)) == 300
    assert [(m.data["n"], m.id) for m in kit.messages()] == list(enumerate(ids))


@only("postgres")
async def test_many_events_go_in_one_statement(kit):
    kit.sql(
        """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN INSERT INTO public.effects (n) VALUES (1); RETURN NULL; END';
           CREATE TRIGGER note AFTER INSERT ON recado.outbox
           FOR EACH STATEMENT EXECUTE FUNCTION note()"""
    )
    async with kit.begin() as db:
        await kit.send(db, *map(Ping, range(1_000)))

    assert kit.effects() == [1]


@only("postgres-asyncpg")
async def test_a_connection_from_an_asyncpg_pool_will_do(kit):
    async with (
        asyncpg.create_pool(kit.url, min_size=1) as pool,
        pool.acquire() as db,
        db.transaction(),
    ):
        await kit.send(db, Ping(1))

    assert numbers(kit) == [1]
