"""Random histories of publishing, failing, repairing and deploying, checked against a model."""

import asyncio
import itertools
from collections import Counter, defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import recado
from tests.shop import Boom, Joined, Paid, Ping, Placed, Shop, attempts, write
from tests.support.servers import fresh_database

ATTEMPTS = 2
OPTIONS = [{}, {"on_dead": "skip"}, {"serial": True}, {"batch": 4}]
"""Of each subscription. The nth writes `1000 * n + event.n` as its effect."""


@dataclass
class Model:
    """What one subscription owes and has done, by lane: a key, or a message with none."""

    options: dict
    queues: dict = field(default_factory=lambda: defaultdict(list))
    done: dict = field(default_factory=lambda: defaultdict(list))
    dead: list = field(default_factory=list)

    def lane(self, event):
        if self.options.get("serial"):
            return "all"
        if isinstance(event, Ping):
            return event
        return ("customers", event.customer) if isinstance(event, Joined) else event.order

    def add(self, event):
        self.queues[self.lane(event)].append(event)

    def work(self, spoilt):
        for lane, queue in self.queues.items():
            while queue and queue[0] not in self.dead:
                if queue[0].n not in spoilt:
                    self.done[lane].append(queue.pop(0))
                else:
                    self.dead.append(queue.pop(0) if "on_dead" in self.options else queue[0])

    def resolve(self, event, replay):
        self.dead.remove(event)
        if "on_dead" in self.options:
            if replay:
                self.add(event)
        elif not replay:
            self.queues[self.lane(event)].remove(event)


draft = st.tuples(
    st.sampled_from([Placed, Paid, Joined, Ping]),
    st.integers(1, 2),
    st.sampled_from(["fine", "fine", "flaky", "spoilt"]),
)


class Promises(RuleBasedStateMachine):
    def __init__(self, database):
        super().__init__()
        self.resources = ExitStack()
        self.shop = Shop(self.resources.enter_context(database))
        self.numbers = itertools.count()
        self.events, self.flaky, self.spoilt = {}, set(), set()
        self.models, self.names = [], []
        self.background = self.resources.enter_context(ExitStack())

    @initialize(subscriptions=st.integers(1, 3), drafts=st.lists(draft, min_size=8, max_size=12))
    def begin(self, subscriptions, drafts):
        for _ in range(subscriptions):
            self.subscribe()
        self.publish(drafts, commit=True)

    def release(self):
        bus = self.shop.new_bus()
        for index, (*formerly, name) in enumerate(self.names):
            options = OPTIONS[index] | {"formerly": formerly, "start": "oldest"}
            handler = self.handler(index, "batch" in options)
            bus.subscribe(name, redeliver=attempts(ATTEMPTS), concurrency=2, **options)(handler)
        return bus

    def handler(self, index, batch):
        Event, Db = Placed | Paid | Joined | Ping, self.shop.Db

        def one(event: Event, message: recado.Message, db: Db):
            db.execute(write(1000 * index + event.n))
            if event.n in self.spoilt or (event.n in self.flaky and message.attempt < ATTEMPTS):
                raise Boom

        def many(events: list[Event], messages: list[recado.Message], db: Db):
            for event, message in zip(events, messages, strict=True):
                one(event, message, db)

        return many if batch else one

    @rule(
        drafts=st.lists(draft, min_size=1, max_size=6), commit=st.sampled_from([True, True, False])
    )
    def publish(self, drafts, commit):
        events = []
        for kind, key, nature in drafts:
            n = next(self.numbers)
            events.append(Ping(n) if kind is Ping else kind(key, n))
            {"flaky": self.flaky, "spoilt": self.spoilt}.get(nature, set()).add(n)
        with self.shop.connect() as db:
            self.shop.bus.publish(db, *events)
            if commit:
                db.commit()
                self.events |= {event.n: event for event in events}
                for model, event in itertools.product(self.models, events):
                    model.add(event)

    @precondition(lambda self: len(self.models) < len(OPTIONS))
    @rule()
    def subscribe(self):
        self.names.append([f"subscription-{len(self.models)}"])
        self.models.append(model := Model(OPTIONS[len(self.models)]))
        for event in self.events.values():
            model.add(event)

    @rule(data=st.data())
    def rename(self, data):
        names = self.names[data.draw(st.integers(0, len(self.names) - 1))]
        names.append(f"{names[-1]}+")

    @rule(grace=st.sampled_from([0, 5]))
    def replace_the_running_worker(self, grace):
        self.background.close()
        self.background.enter_context(self.release().running(grace=grace))

    @precondition(
        lambda self: any(model.dead or any(model.queues.values()) for model in self.models)
    )
    @rule(data=st.data(), action=st.sampled_from(["replay", "mend and replay", "discard"]))
    def resolve_a_dead_letter(self, data, action):
        self.drain_and_compare()
        dead = [(i, e.n) for i, model in enumerate(self.models) for e in model.dead]
        if dead:
            index, n = data.draw(st.sampled_from(dead))
            letters = self.shop.dead(subscription=self.names[index][-1])
            ids = [letter["id"] for letter in letters if letter["payload"]["n"] == n]
            if action == "mend and replay":
                self.spoilt.discard(n)
            assert getattr(self.shop.operator, action.split()[-1])(ids=ids) == 1
            self.models[index].resolve(self.events[n], replay=action != "discard")

    def drain_and_compare(self):
        asyncio.run(asyncio.wait_for(self.release().adrain(), 20))
        effects, letters = self.shop.effects(), self.shop.dead()
        for index, model in enumerate(self.models):
            model.work(self.spoilt)
            name, done = self.names[index][-1], defaultdict(list)
            for event in (self.events[n % 1000] for n in effects if n // 1000 == index):
                done[model.lane(event)].append(event)
            assert done == model.done
            dead = [d["payload"]["n"] for d in letters if d["subscription"] == name]
            assert sorted(dead) == sorted(event.n for event in model.dead)
            held = sum(e not in model.dead for queue in model.queues.values() for e in queue)
            assert self.shop.backlog(name) == +Counter(held=held, dead=len(dead))

    def teardown(self):
        with self.resources:
            self.drain_and_compare()


def check(new_database):
    quick = settings(
        max_examples=8,
        stateful_step_count=15,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(2)(lambda: Promises(new_database())), settings=quick)


def test_the_promises_hold_on_sqlite(tmp_path):
    files = itertools.count()
    check(lambda: nullcontext(f"sqlite:///{tmp_path}/{next(files)}.db"))


def test_the_promises_hold_on_postgres(postgres_server):
    check(lambda: fresh_database(postgres_server))
