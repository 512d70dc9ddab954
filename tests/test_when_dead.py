"""Whatever makes a dead letter, its `when_dead` handler takes effect exactly once."""

import asyncio
import signal
from dataclasses import dataclass

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

import recado
from tests.faults.events import Job
from tests.shop import Boom, Paid, Ping, Placed, attempts, collect, write


@recado.event("orders.placed", key="order", expires=1e-6)
@dataclass
class Late:
    order: int
    n: int


@recado.event("orders.placed", key="order")
@dataclass
class Unfit:
    order: int
    n: str


def hopeless(event: Placed):
    raise recado.PermanentError("no flour")


@pytest.mark.parametrize(
    ("sent", "why"),
    [
        pytest.param(Placed(1, 1), "Boom", id="attempts"),
        pytest.param(Placed(1, 2), "PermanentError", id="permanent"),
        pytest.param(Placed(1, 3), "time limit", id="timeout"),
        pytest.param(Late(1, 4), "Expired", id="expiry"),
    ],
)
def test_it_runs_once_for_each_cause_and_publishes_in_its_transaction(shop, sent, why):
    given, refunds = [], collect(shop.bus, "refunds", Paid)

    def refund(event: Placed, message: recado.Message, db: shop.Db, bus: recado.Bus):
        given.append(message)
        db.execute(write(event.n))
        bus.publish(db, Paid(event.order))

    limit = 0.3 if why == "time limit" else 60

    @shop.bus.subscribe("kitchen", when_dead=refund, redeliver=attempts(2), timeout=limit)
    async def cook(event: Placed, message: recado.Message):
        if event.n == 3 and message.attempt == 2:
            await asyncio.Event().wait()
        if event.order == 1:
            raise recado.PermanentError if event.n == 2 else Boom

    [id, _] = shop.publish(sent, Placed(2), headers={"tenant": "acme"})
    shop.bus.drain()

    [message], [letter] = given, shop.dead()
    assert (shop.effects(), refunds) == ([sent.n], [Paid(1)])
    assert (message.id, message.attempt, message.headers) == (id, 1, {"tenant": "acme"})
    assert why in message.error == letter["error"]
    assert not letter["when_dead"]


def test_a_payload_that_does_not_fit_reaches_one_that_takes_only_the_message(shop):
    seen = []

    def raw(message: recado.Message):
        seen.append(message.data)

    def typed(event: Placed):
        seen.append(event)

    collect(shop.bus, "raw", Placed, when_dead=raw)
    collect(shop.bus, "typed", Placed, when_dead=typed)
    shop.publish(Unfit(1, "x"))
    shop.bus.drain()

    assert seen == [{"order": 1, "n": "x"}]
    assert [letter["when_dead"] for letter in shop.dead(subscription="typed")] == [False, True]


def test_in_a_batch_it_runs_for_the_guilty_alone_under_the_hooks_and_ahead_of_the_key(shop):
    wrapped = []

    @shop.bus.around
    def note(messages: list[recado.Message]):
        wrapped.extend(message.data["n"] for message in messages if message.error)
        yield

    async def refund(event: Placed, db: AsyncSession):
        await db.execute(text(write(event.n)))

    @shop.bus.subscribe("kitchen", when_dead=refund, serial=True, redeliver=attempts(2))
    def cook(events: list[Placed]):
        if Placed(1, 5) in events:
            raise Boom

    shop.publish(*(Placed(1, n) for n in range(8)))
    shop.bus.drain()

    assert (shop.effects(), wrapped) == ([5], [5])
    assert shop.backlog("kitchen") == {"dead": 1, "held": 2}


@pytest.mark.parametrize("on_dead", ["hold", "skip"])
def test_a_replayed_message_that_dies_again_is_not_refunded_again(shop, on_dead):
    def refund(event: Placed | Ping, db: shop.Db):
        db.execute(write(event.n))

    @shop.bus.subscribe("kitchen", when_dead=refund, on_dead=on_dead)
    def cook(event: Placed | Ping):
        raise recado.PermanentError

    shop.publish(Placed(1, 1), Ping(2))
    for _ in range(3):
        shop.bus.drain()
        assert shop.operator.replay() == 2

    assert sorted(shop.effects()) == [1, 2]


def test_it_has_its_own_attempts_and_dead_letter_and_a_replay_of_that_runs_only_it(shop):
    tries, cooked = [], []

    def refund(event: Placed, message: recado.Message, db: shop.Db):
        tries.append((message.attempt, "no flour" in message.error))
        db.execute(write(event.n))
        if len(tries) < 4:
            raise Boom

    @shop.bus.subscribe("kitchen", when_dead=refund, redeliver=attempts(2))
    def cook(event: Placed):
        cooked.append(event)
        hopeless(event)

    shop.publish(Placed(1, 7))
    shop.bus.drain()
    first, second = shop.dead()
    assert (first["when_dead"], second["when_dead"], shop.effects()) == (False, True, [])

    shop.operator.replay(ids=[second["id"]])
    shop.bus.drain()

    assert tries == [(1, True), (2, True)] * 2
    assert (shop.effects(), len(cooked), shop.dead()) == ([7], 1, [first])


def test_once_queued_it_outlives_a_discard_and_a_release_that_lacks_it(shop):
    def put_off(event: Placed):
        raise recado.RetryLater(3600)

    def refund(event: Placed, db: shop.Db):
        db.execute(write(event.n))

    shop.bus.subscribe("kitchen", when_dead=put_off)(hopeless)
    shop.publish(Placed(1, 7))
    shop.bus.drain()
    shop.sql(f"UPDATE {shop.table('inbox')} SET ready_at = 1 WHERE postponed")  # an hour on
    assert shop.operator.discard() == 1

    without, mended = shop.new_bus(), shop.new_bus()
    seen = collect(without, "kitchen", Placed)
    without.drain()
    collect(mended, "kitchen", Placed, when_dead=refund)
    mended.drain()

    assert (seen, shop.effects(), shop.backlog("kitchen")) == ([], [7], {})


def test_one_that_could_never_run_is_refused():
    def other_event(event: Ping): ...
    def batch(events: list[Placed]): ...
    def no_subject(): ...

    for wrong, fix in [
        (other_event, "does not take 'orders.placed'"),
        (batch, "not a list"),
        (no_subject, "recado.Message"),
        ("refund", "not a function"),
    ]:
        with pytest.raises(recado.ConfigurationError, match=fix):
            recado.Handlers().subscribe("kitchen", when_dead=wrong)(hopeless)


APP = """
import itertools, os, random, signal, sqlite3, threading
import recado
from tests.faults.events import Job

URL, KILL_AT = os.environ["URL"], int(os.environ.get("KILL_AT", 0))
Db = sqlite3.Connection if URL.startswith("sqlite") else __import__("psycopg").Connection
bus = recado.Bus(URL, service="shop", lease=0.3, max_connections=8)
calls = itertools.count(1)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def maybe_die():
    if next(calls) == KILL_AT:
        threading.Timer(random.uniform(0, 0.003), die).start()

def refund(event: Job, db: Db):
    db.execute(f"INSERT INTO effects (n) VALUES ({event.n})")
    maybe_die()

@bus.subscribe("kitchen", when_dead=refund)
def cook(event: Job):
    if event.n < 0:
        die()
    maybe_die()
    raise recado.PermanentError
"""


def drain_in_a_process(shop, processes, **env):
    (processes.folder / "app.py").write_text(APP)
    return processes.run("app:bus", "--drain", env={"URL": shop.url, **env}).wait()


def test_it_runs_for_a_message_that_kills_its_worker(shop, processes):
    shop.publish(Job(-1, 0))
    assert drain_in_a_process(shop, processes) == -signal.SIGKILL
    # Spare the test the deaths in company, and all but the last alone.
    shop.sql(f"UPDATE {shop.table('inbox')} SET interruptions = 2, deaths = 2")

    exits = [drain_in_a_process(shop, processes) for _ in range(2)]

    assert (exits, shop.effects()) == ([-signal.SIGKILL, 0], [-1])
    assert "worker died" in shop.dead()[0]["error"]


def test_kills_among_deaths_and_refunds_leave_one_refund_each(shop, processes):
    shop.publish(*(Job(n, n) for n in range(300)))

    for count in (60, 130, 150):
        assert drain_in_a_process(shop, processes, KILL_AT=str(count)) == -signal.SIGKILL
    assert len(shop.effects()) < 300, "the kills should have come in the thick of the work"
    assert drain_in_a_process(shop, processes) == 0

    assert sorted(shop.effects()) == list(range(300))
    assert [letter["when_dead"] for letter in shop.dead()] == [False] * 300


def test_a_replay_calls_off_one_that_has_not_committed_until_the_message_dies_again(shop):
    tries, refunds_open = [], []

    def refund(event: Placed, db: shop.Db):
        if not refunds_open:
            raise recado.RetryLater(3600)
        db.execute(write(event.n))

    @shop.bus.subscribe("kitchen", when_dead=refund)
    def cook(event: Placed):
        tries.append(event.n)
        if event.n == 1 or tries.count(2) == 1:
            raise recado.PermanentError

    shop.publish(Placed(1, 1), Placed(2, 2))
    shop.bus.drain()
    refunds_open.append(True)
    shop.operator.replay()
    shop.bus.drain()

    assert shop.effects() == [1]
    assert shop.backlog("kitchen") == {"dead": 1}


def test_a_release_that_drops_it_says_what_is_left_waiting(shop, caplog):
    def refund(event: Placed):
        raise recado.RetryLater(3600)

    shop.bus.subscribe("kitchen", when_dead=refund)(hopeless)
    shop.publish(Placed(1, 1))
    shop.bus.drain()
    shop.sql(f"UPDATE {shop.table('inbox')} SET ready_at = 1 WHERE NOT dead")

    next_release = shop.new_bus()
    next_release.subscribe("kitchen")(hopeless)
    next_release.drain()

    assert "kitchen has no when_dead for orders.placed" in caplog.text
