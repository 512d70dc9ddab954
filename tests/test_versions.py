"""Events over time: old payloads, newer ones, computed keys, and messages that come too late."""

import logging
import time
from dataclasses import dataclass, make_dataclass
from datetime import timedelta
from decimal import Decimal

import pydantic
import pytest

import recado
from tests.shop import Paid, Shop, attempts, collect, write
from tests.support.waiting import wait_until


def priced(*fields, **options):
    """The class of one topic, as some release defines it."""
    cls = make_dataclass("Priced", [("order", int), *((name, int) for name in fields)])
    return recado.event("orders.priced", key="order", **options)(cls)


def in_cents(payload):
    return {"order": payload["order"], "cents": payload["euros"] * 100}


def with_tax(payload):
    return {**payload, "tax": payload["cents"] // 10}


V1 = priced("euros")
V2 = priced("cents", version=2, upgrade={1: in_cents})
V3 = priced("cents", version=3, upgrade={1: in_cents})
V4 = priced("cents", "tax", version=4, upgrade={3: with_tax, 1: in_cents})


def deploy(shop, kind, **options):
    """Drain with a release that takes `kind`, and return what its handler was given."""
    bus = shop.new_bus()
    seen = collect(bus, "kitchen", kind, concurrency=1, **options)
    bus.drain()
    return seen


@pytest.mark.parametrize("batch", [False, True], ids=["one", "a batch"])
def test_each_payload_passes_through_the_upgrades_from_its_own_version_on(shop, batch):
    shop.publish(V1(1, 1), V2(1, 200), V3(1, 300), V4(1, 400, 0))

    expected = [V4(1, 100, 10), V4(1, 200, 20), V4(1, 300, 30), V4(1, 400, 0)]
    assert deploy(shop, list[V4] if batch else V4) == ([expected] if batch else expected)
    raw = shop.messages()
    assert [message.version for message in raw] == [1, 2, 3, 4]
    assert raw[0].data == {"order": 1, "euros": 1}


def test_an_upgrade_may_give_rich_values_to_a_pydantic_class(sqlite_url):
    def exact(payload):
        return {"order": payload["order"], "price": Decimal(payload["euros"]) / 4}

    @recado.event("orders.priced", version=2, upgrade={1: exact})
    class Exact(pydantic.BaseModel):
        order: int
        price: Decimal

    shop = Shop(sqlite_url)
    shop.publish(V1(2**70, 1))

    assert deploy(shop, Exact) == [Exact(order=2**70, price=Decimal("0.25"))]


@pytest.mark.parametrize(
    ("lift", "why"),
    [
        pytest.param(lambda payload: payload["pounds"], "KeyError('pounds')", id="raises"),
        pytest.param(lambda payload: None, "must return", id="returns nothing"),
        pytest.param(lambda payload: payload, "cents", id="leaves it unfit"),
        pytest.param(lambda payload: {"cents": object()}, "object", id="is not JSON"),
    ],
)
def test_a_bad_upgrade_makes_a_dead_letter_at_once_and_a_mended_one_lifts_it(shop, lift, why):
    shop.publish(V1(1, 5))

    assert deploy(shop, priced("cents", version=2, upgrade={1: lift}), redeliver=attempts(3)) == []
    [letter] = shop.dead()
    assert (letter["attempts"], letter["version"]) == (1, 1)
    assert letter["payload"] == {"order": 1, "euros": 5}
    assert why in letter["error"]

    shop.operator.replay()
    assert deploy(shop, V4) == [V4(1, 500, 50)]


@pytest.mark.parametrize("batch", [False, True], ids=["one", "a batch"])
def test_a_newer_version_waits_with_its_key_for_a_newer_worker(shop, batch):
    def handled(kind):
        seen = deploy(shop, list[kind] if batch else kind, redeliver=attempts(1))
        return [event for events in seen for event in events] if batch else seen

    shop.publish(V1(1, 1), V2(1, 200), V1(1, 3), V2(2, 400), V1(3, 5))

    assert sorted(handled(V1), key=str) == [V1(1, 1), V1(3, 5)]
    assert shop.dead() == []
    assert sum(shop.backlog("kitchen").values()) == 3
    assert sorted(handled(V2), key=lambda e: e.order) == [V2(1, 200), V2(1, 300), V2(2, 400)]


def test_old_and_new_workers_side_by_side_keep_each_keys_order(shop):
    old, new = shop.new_bus(), shop.new_bus()

    @old.subscribe("kitchen", redeliver=attempts(1))
    def before(event: V1, db: shop.Db):
        db.execute(write(event.euros))

    @new.subscribe("kitchen", redeliver=attempts(1))
    def after(event: V2, db: shop.Db):
        db.execute(write(event.cents // 100))

    with old.running(), new.running():
        shop.publish(*(V1(n % 4, n) if n % 3 else V2(n % 4, n * 100) for n in range(60)))
        shop.wait_for_backlog("kitchen")

    assert sorted(shop.effects(), key=lambda n: n % 4) == sorted(range(60), key=lambda n: n % 4)


def test_a_worker_says_that_it_is_leaving_a_newer_version(shop, caplog):
    shop.publish(V2(1, 100))

    deploy(shop, V1)

    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "orders.priced" in warning.getMessage()
    assert "version" in warning.getMessage()


@pytest.mark.parametrize(
    "setting",
    [
        {"version": 0},
        {"version": "2"},
        {"upgrade": {1: in_cents}},
        {"upgrade": {2: in_cents}, "version": 2},
        {"upgrade": {"1": in_cents}, "version": 2},
        {"upgrade": {1: "in_cents"}, "version": 2},
        {"upgrade": in_cents, "version": 2},
        {"expires": 0},
        {"expires": "5m"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_wrong_setting(setting):
    with pytest.raises(recado.ConfigurationError, match=next(iter(setting))):
        priced(**setting)


def test_a_key_function_shares_its_key_with_fields_that_read_the_same(shop):
    @recado.event("orders.moved", key=lambda e: f"{e.tenant}/{e.order}" if e.tenant else None)
    @dataclass
    class Moved:
        tenant: str
        order: int

    seen = []

    @shop.bus.subscribe("kitchen", concurrency=1)
    def cook(event: Moved | Paid, message: recado.Message):
        if isinstance(event, Paid):
            raise recado.PermanentError
        seen.append(message.key)

    shop.publish(Paid("acme/1"), Moved("acme", 1), Moved("bolt", 1), Moved("", 1))
    shop.bus.drain()

    assert (set(seen), shop.backlog("kitchen")) == ({"bolt/1", None}, {"held": 1, "dead": 1})
    with pytest.raises(recado.PublishError, match=r"orders\.moved.*255"):
        shop.publish(Moved("x" * 300, 1))


Stale = priced("n", expires=1e-6)
Fresh = priced("n", expires=timedelta(hours=1))


@pytest.mark.parametrize("batch", [False, True], ids=["one", "a batch"])
def test_a_late_message_ends_visibly_and_lets_its_key_go_on(shop, batch, caplog):
    shop.publish(Fresh(1, 1), Stale(1, 2), Fresh(1, 3))

    seen = deploy(shop, list[Fresh] if batch else Fresh)

    assert seen == ([[Fresh(1, 1)], [Fresh(1, 3)]] if batch else [Fresh(1, 1), Fresh(1, 3)])
    [letter] = shop.dead()
    assert (letter["expired"], letter["attempts"], letter["payload"]["n"]) == (True, 0, 2)
    [row] = shop.operator.status()["subscriptions"]
    assert (row["expired"], row["dead"]) == (1, 0)
    assert [r.levelname for r in caplog.records if "too late" in r.getMessage()] == ["WARNING"]

    shop.operator.replay()
    assert deploy(shop, Fresh) == []
    assert [letter["expired"] for letter in shop.dead()] == [True]


def test_a_message_expires_while_it_keeps_being_put_off(shop):
    brief = priced(expires=0.3)

    @shop.bus.subscribe("kitchen")
    def cook(event: brief):
        raise recado.RetryLater(0.02)

    with shop.bus.running():
        shop.publish(brief(1))
        [letter] = wait_until(shop.dead)

    assert letter["expired"]


@pytest.mark.parametrize("behind", ["its key", "a connection"])
def test_a_message_expires_while_it_waits_inside_the_worker(database_url, behind):
    shop, brief = Shop(database_url, max_connections=4), priced(expires=0.4)

    @shop.bus.subscribe("kitchen")
    def cook(event: brief, db: shop.Db):
        db.execute(write(event.order))
        time.sleep(0.6)  # longer than the other may wait

    with shop.bus.running():
        shop.publish(brief(1), brief(1 if behind == "its key" else 2))
        shop.wait_for_backlog("kitchen")

    assert len(shop.effects()) <= 1
    assert [letter["expired"] for letter in shop.dead()] == [True] * (2 - len(shop.effects()))
