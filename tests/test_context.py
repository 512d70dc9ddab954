"""Hooks carry a tenant from the request to the handler and beyond, and to nobody else."""

import asyncio
import secrets
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from contextvars import ContextVar
from urllib.parse import urlsplit

import psycopg
import pytest

import recado
from tests.conformance.kits import KITS
from tests.shop import Boom, Paid, Ping, Placed, attempts, collect, write

tenant = ContextVar("tenant", default=None)


def carry_the_tenant(bus):
    bus.carry(tenant, set_local="app.tenant")


@contextmanager
def acting_as(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


def publish_as(shop, name, *events, **options):
    with acting_as(name):
        shop.publish(*events, **options)


def test_a_tenant_travels_down_a_chain_of_plain_and_async_handlers(shop):
    names, seen = ["acme", None, "bolt"] * 10, {}
    carry_the_tenant(shop.bus)

    @shop.bus.subscribe("payments")
    def charge(event: Placed, db: shop.Db, bus: recado.Bus):
        bus.publish(db, Paid(event.order))

    @shop.bus.subscribe("receipts")
    async def send(event: Paid):
        await asyncio.sleep(0.001)  # others run in between
        seen[event.order] = await asyncio.to_thread(tenant.get)

    for order, name in enumerate(names):
        publish_as(shop, name, Placed(order))
    shop.bus.drain()

    assert seen == dict(enumerate(names))


@pytest.mark.parametrize("hooked", [False, True], ids=["no hook", "a hook"])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_every_attempt_starts_with_no_variable_of_the_last_or_of_the_host(lite, kind, hooked):
    found = []

    def cook(event: Placed, message: recado.Message):
        found.append(tenant.get())
        tenant.set("left behind")
        if message.attempt == 1 and event.n % 2:
            raise Boom

    async def acook(event: Placed, message: recado.Message):
        await asyncio.sleep(0)
        cook(event, message)

    async def host():
        tenant.set("host")
        await lite.bus.adrain()
        return tenant.get()

    if hooked:
        carry_the_tenant(lite.bus)
    subscribe = lite.bus.subscribe("kitchen", concurrency=1, redeliver=attempts(2))
    subscribe(cook if kind == "def" else acook)
    lite.publish(*(Placed(1, n) for n in range(6)))

    assert asyncio.run(host()) == "host"
    assert found == [None] * 9


def test_header_hooks_add_up_leave_out_none_and_give_way_to_the_call(lite):
    lite.publish(Ping(0))  # hooks count even when added after a first publish
    lite.bus.headers(lambda: {"tenant": tenant.get(), "region": "eu"})
    lite.bus.headers(lambda: {"release": "7"})
    lite.bus.headers(lambda: None)

    publish_as(lite, "acme", Ping(1), headers={"region": "us"})
    lite.publish(Ping(2))

    assert [message.headers for message in lite.messages()] == [
        {},
        {"tenant": "acme", "region": "us", "release": "7"},
        {"region": "eu", "release": "7"},
    ]


@pytest.mark.parametrize(
    ("hook", "error"),
    [
        pytest.param(lambda: {"tenant": 7}, recado.PublishError, id="not text"),
        pytest.param(lambda: "acme", recado.PublishError, id="not a mapping"),
        pytest.param(ContextVar("unset").get, LookupError, id="raises"),
    ],
)
def test_nothing_is_published_past_a_header_hook_that_fails(lite, hook, error):
    lite.bus.headers(hook)

    with lite.transaction() as db, pytest.raises(error):
        lite.bus.publish(db, Ping(1))

    assert lite.messages() == []


def test_hooks_nest_in_order_around_the_whole_transaction(shop):
    story = []

    @shop.bus.around
    def outer(message: recado.Message, /):
        story.append("outer")
        try:
            yield
        except Boom:
            story.append(("failed", shop.effects()))
            raise
        story.append(("committed", shop.effects()))

    @shop.bus.around
    @contextmanager
    def inner():
        story.append("inner")
        yield

    @shop.bus.subscribe("kitchen", redeliver=attempts(2))
    def cook(event: Ping, message: recado.Message, db: shop.Db):
        db.execute(write(message.attempt))
        if message.attempt == 1:
            raise Boom

    shop.publish(Ping(1))
    shop.bus.drain()

    assert story == ["outer", "inner", ("failed", []), "outer", "inner", ("committed", [2])]


@pytest.mark.parametrize("decorate", [lambda hook: hook, asynccontextmanager], ids=["bare", "cm"])
def test_an_async_hook_wraps_async_handlers_and_is_refused_around_a_plain_def(lite, decorate):
    seen = []

    @lite.bus.around
    @decorate
    async def look_up(message: recado.Message):
        tenant.set(await asyncio.sleep(0, message.key))
        yield

    @lite.bus.subscribe("audit")
    async def record(event: Placed):
        seen.append(tenant.get())

    lite.publish(Placed("acme"))
    lite.bus.drain()
    assert seen == ["acme"]

    collect(lite.bus, "kitchen", Ping)
    with pytest.raises(recado.ConfigurationError, match=r"look_up is async.*keep, a plain def"):
        lite.bus.drain()


def swallows():
    with suppress(Boom):
        yield


def translates():
    try:
        yield
    except Boom:
        raise recado.PermanentError from None


def refuses():
    raise Boom
    yield


def never_yields():
    return
    yield


def fails_afterwards():
    yield
    raise Boom


@pytest.mark.parametrize(
    ("hook", "fails", "effects", "attempts_spent"),
    [
        (swallows, True, [], [3]),
        (translates, True, [], [1]),
        (refuses, False, [], [3]),
        (never_yields, False, [], [3]),
        (fails_afterwards, False, [1], []),
    ],
)
def test_no_hook_can_lose_a_message_or_double_it(lite, hook, fails, effects, attempts_spent):
    lite.bus.around(hook)

    @lite.bus.subscribe("kitchen", redeliver=attempts(3))
    def cook(event: Ping, db: lite.Db):
        db.execute(write(event.n))
        if fails:
            raise Boom

    lite.publish(Ping(1))
    lite.bus.drain()

    assert lite.effects() == effects
    assert [letter["attempts"] for letter in lite.dead()] == attempts_spent


def test_a_hook_of_the_wrong_shape_is_refused(lite):
    def returns(message: recado.Message): ...
    async def awaits(): ...
    def unannotated(message):
        yield

    def takes_db(db: lite.Db):
        yield

    for register, hook, fix in [
        (lite.bus.around, returns, "must yield"),
        (lite.bus.around, unannotated, "annotate `message`"),
        (lite.bus.around, takes_db, "set_local"),
        (lite.bus.headers, awaits, "plain def"),
    ]:
        with pytest.raises(recado.ConfigurationError, match=f"{hook.__name__}.*{fix}"):
            register(hook)


def test_set_local_is_refused_once_it_would_come_too_late(shop):
    @shop.bus.subscribe("kitchen", redeliver=attempts(1))
    def cook(event: Ping, message: recado.Message, db: shop.Db):
        message.set_local("app.tenant", "acme")

    shop.publish(Ping(1))
    shop.bus.drain()

    assert "already begun" in shop.dead()[0]["error"]


def test_under_a_hook_of_one_message_no_batch_mixes_tenants(shop):
    batches = []
    carry_the_tenant(shop.bus)

    @shop.bus.subscribe("kitchen", serial=True)
    def cook(events: list[Ping]):
        batches.append((tenant.get(), [event.n for event in events]))

    sent = [("acme", [1, 2]), ("bolt", [3]), (None, [4, 5]), ("acme", [6])]
    for name, numbers in sent:
        publish_as(shop, name, *map(Ping, numbers))
    shop.bus.drain()

    assert batches == sent


def test_a_hook_of_many_messages_sees_a_whole_batch(lite):
    seen = []

    @lite.bus.around
    def count(messages: list[recado.Message]):
        seen.append([message.headers["request"] for message in messages])
        yield

    collect(lite.bus, "kitchen", list[Ping])
    for request in "abc":
        lite.publish(Ping(1), headers={"request": request})
    lite.bus.drain()

    assert seen == [["a", "b", "c"]]


@pytest.fixture
def ordinary_url(postgres_url):
    """The database, for a role that row-level security applies to."""
    role, parts = f"recado_test_{secrets.token_hex(6)}", urlsplit(postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{role}'")
        try:
            admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO {role}")
            admin.execute(f"GRANT CREATE ON SCHEMA public TO {role}")
            yield parts._replace(netloc=f"{role}:{role}@{parts.netloc.rpartition('@')[2]}").geturl()
        finally:
            admin.execute(f"DROP OWNED BY {role} CASCADE")
            admin.execute(f"DROP ROLE {role}")


@pytest.mark.parametrize("handle", [name for name in KITS if name.startswith("postgres")])
def test_row_level_security_holds_for_each_message_on_one_connection(ordinary_url, handle):
    awkward = "o'hara; \\ %s :x $1 é"
    with closing(KITS[handle](ordinary_url)) as kit:
        with kit.transaction() as db:
            db.execute("CREATE TABLE notes (tenant text, n int)")
            db.execute("INSERT INTO notes VALUES ('acme', 1), (%s, 20), ('bolt', 300)", [awkward])
            db.execute(
                """ALTER TABLE notes ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
                   CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant', true))
                """
            )
        carry_the_tenant(kit.bus)
        visible = "SELECT coalesce(sum(n), 0) FROM notes"

        async def count(event, db):
            await kit.write(db, await kit.execute(db, visible))
            if event.n:
                await kit.execute(db, "INSERT INTO notes VALUES ('acme', 4000)")

        @kit.handler(serial=True, on_dead="skip", redeliver=attempts(1))
        async def with_db(event, message, db):
            await count(event, db)

        @kit.handler(name="late", db=False, serial=True, on_dead="skip", redeliver=attempts(1))
        async def late(event, message, db):
            async with kit.within(message.transaction(kit.handle)) as db:
                await count(event, db)

        for name, trespasses in [("acme", 0), (None, 0), (awkward, 0), ("bolt", 1), (None, 0)]:
            publish_as(kit, name, Ping(trespasses))
        for name in ("kitchen", "late"):
            kit.bus.drain(only=name)

        assert kit.effects() == [1, 0, 20, 0] * 2
        assert ["row-level security" in letter["error"] for letter in kit.dead()] == [True] * 2
