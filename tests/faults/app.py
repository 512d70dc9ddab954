"""The application under test: `recado run tests.faults.app:bus`, shaped by a `Script`.

A handler leaves two traces. Its row in `effects` is part of its transaction. Its line in the
journal file is not, so that shows every try, even one that was rolled back or killed.
"""

import asyncio
import itertools
import os
import random
import signal
import threading
import time

import msgspec

import recado
from tests.faults import handles
from tests.faults.events import Chore, Job
from tests.faults.script import Script, Subscription

script = msgspec.json.decode(os.environ["SCRIPT"], type=Script)
journal = os.open("journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
begun = itertools.count(1)

if any(subscription.handle == "django" for subscription in script.subscriptions):
    django_connection = handles.configure_django(script.url)
bus = recado.Bus(script.url, service="faults", **script.options)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def linger(role, event, message):
    """Yields the times to sleep, so that blocking and async handlers can share it."""
    os.write(journal, f"{role.name} {event.n} {message.attempt} {os.getpid()}\n".encode())
    if event.n == role.fatal:
        die()
    if next(begun) == role.dies_after:
        threading.Timer(random.uniform(0, 0.003), die).start()
    if event.n < role.quick_until:
        return
    while role.gated and not os.path.exists("gate"):
        yield 0.01
    if role.pause:
        yield role.pause


def write(role, db, event):
    """Yields each statement's result, for an async handler to await."""
    if role.locks_row:
        yield handles.execute(role.handle, db, "UPDATE counter SET total = total + :n", n=1)
    sql = "INSERT INTO effects (subscription, n, lane, pid) VALUES (:name, :n, :lane, :pid)"
    values = {"name": role.name, "n": event.n, "lane": event.lane, "pid": os.getpid()}
    yield handles.execute(role.handle, db, sql, **values)
    if role.forwards:
        publish = bus.apublish if handles.is_async(role.handle) else bus.publish
        yield publish(db, Chore(event.n))


def blocking_handlers(role, Event, Handle):
    def do_linger(event, message):
        for seconds in linger(role, event, message):
            time.sleep(seconds)

    def with_db(event: Event, message: recado.Message, db: Handle):
        list(write(role, db, event))
        do_linger(event, message)

    def late(event: Event, message: recado.Message):
        do_linger(event, message)
        with message.transaction(Handle) as db:
            list(write(role, db, event))

    def batch(events: list[Event], messages: list[recado.Message], db: Handle):
        for event, message in zip(events, messages, strict=True):
            with_db(event, message, db)

    return {"db": with_db, "late": late, "batch": batch}


def async_handlers(role, Event, Handle):
    async def do_linger(event, message):
        for seconds in linger(role, event, message):
            if role.blocks_loop:
                time.sleep(seconds)
            else:
                await asyncio.sleep(seconds)

    async def do_write(db, event):
        for statement in write(role, db, event):
            await statement

    async def with_db(event: Event, message: recado.Message, db: Handle):
        await do_write(db, event)
        await do_linger(event, message)

    async def late(event: Event, message: recado.Message):
        await do_linger(event, message)
        async with message.transaction(Handle) as db:
            await do_write(db, event)

    async def batch(events: list[Event], messages: list[recado.Message], db: Handle):
        for event, message in zip(events, messages, strict=True):
            await with_db(event, message, db)

    return {"db": with_db, "late": late, "batch": batch}


def subscribe(role: Subscription):
    make = async_handlers if handles.is_async(role.handle) else blocking_handlers
    handlers = make(role, Job if role.keyed else Chore, handles.handle_type(role.handle))
    redeliver = recado.Redelivery(attempts=role.attempts)
    bus.subscribe(role.name, redeliver=redeliver, **role.options)(handlers[role.style])


for subscription in script.subscriptions:
    subscribe(subscription)
