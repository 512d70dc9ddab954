"""One message per tick, however many workers run, and whatever the clocks do."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import recado
from recado.messaging.schedule import Schedule
from tests.shop import Boom, Ping, collect
from tests.support.waiting import wait_until

DAY = 86_400


@recado.event("clock.ticked")
@dataclass
class Ticked:
    at: datetime


def ticked(tick):
    return Ticked(tick)


def go_back(shop, seconds):
    """As if no worker had run for so long."""
    shop.sql(f"UPDATE {shop.table('schedules')} SET reached = reached - {seconds}")


def daily(hours_ago):
    """A daily expression, and its last tick. The next is too far off to fall within a test."""
    tick = (datetime.now(UTC) - timedelta(hours=hours_ago)).replace(microsecond=0)
    return f"{tick.second} {tick.minute} {tick.hour} * * *", tick


APP = """
import os
import recado
from tests.faults.events import Chore

bus = recado.Bus(os.environ["URL"], service="shop", max_connections=4)
bus.schedule("* * * * * *", lambda tick: Chore(int(tick.timestamp())), name="tick", missed="all")
"""


def test_three_processes_publish_each_tick_once_and_go_on_when_two_are_killed(shop, processes):
    def wait_for_ticks(count):
        wait_until(lambda: published() >= count, f"{count} ticks", interval=0.05)

    def published():
        return shop.sql(f"SELECT count(*) FROM {shop.table('outbox')}")[0][0]

    (processes.folder / "app.py").write_text(APP)
    *doomed, survivor = (processes.run("app:bus", env={"URL": shop.url}) for _ in range(3))
    wait_until(lambda: len(shop.operator.status()["workers"]) == 3, "three workers", interval=0.1)
    wait_for_ticks(published() + 2)
    for worker in doomed:
        worker.kill()
    wait_for_ticks(published() + 1)
    assert survivor.stop() == 0

    messages = shop.messages()
    ticks = [message.data["n"] for message in messages]
    assert ticks == list(range(ticks[0], ticks[0] + len(ticks)))
    assert all(message.time.timestamp() >= message.data["n"] for message in messages)


@pytest.mark.parametrize(
    ("missed", "hours_late", "days_ago"),
    [("latest", 6, [0]), ("all", 6, [2, 1, 0]), ("skip", 6, []), ("skip", 0.001, [0])],
)
def test_ticks_that_passed_with_no_worker(shop, missed, hours_late, days_ago):
    module, (cron, last) = recado.Handlers(), daily(hours_late)
    module.schedule(cron, ticked, missed=missed)
    seen = collect(module, "clock", Ticked, serial=True)
    shop.bus.include(module)
    shop.bus.drain()
    assert seen == [], "a new schedule has missed nothing"

    go_back(shop, 3 * DAY)
    for _ in range(2):
        shop.bus.drain()

    assert seen == [Ticked(last - timedelta(days=days)) for days in days_ago]


def test_workers_that_start_together_catch_up_on_a_long_gap_once(shop):
    cron, last = daily(6)
    buses = [shop.new_bus(max_connections=4) for _ in range(3)]
    for bus in buses:
        bus.schedule(cron, ticked, missed="all")
    buses[0].drain()
    go_back(shop, 2_500 * DAY)

    with ThreadPoolExecutor() as pool:
        list(pool.map(recado.Bus.drain, buses))

    ticks = [datetime.fromisoformat(message.data["at"]) for message in shop.messages()]
    assert ticks == [last - timedelta(days=days) for days in reversed(range(2_500))]


def test_services_keep_their_own_places_and_header_hooks_stay_out(shop):
    buses = [shop.new_bus("north"), shop.new_bus("south")]
    for bus in buses:
        bus.schedule(daily(6)[0], Ping(1))
        bus.headers(ContextVar("unset").get)
        bus.drain()
    go_back(shop, DAY)
    for bus in buses:
        bus.drain()

    assert [(m.source, m.headers) for m in shop.messages()] == [("north", {}), ("south", {})]


def test_a_function_that_fails_loses_no_tick_and_holds_up_no_other_schedule(shop, caplog):
    troubles, cron = [], daily(6)[0]

    def fragile(tick):
        if troubles:
            raise Boom
        return Ping(1)

    shop.bus.schedule(cron, fragile)
    shop.bus.schedule(cron, Ping(2))
    seen = collect(shop.bus, "clock", Ping)
    shop.bus.drain()
    go_back(shop, DAY)

    troubles.append(True)
    shop.bus.drain()
    assert seen == [Ping(2)]
    assert "fragile could not make its event" in caplog.text

    troubles.clear()
    shop.bus.drain()
    assert seen == [Ping(2), Ping(1)]


# The database's clock cannot be set, so these ask the schedule itself, as a worker would.
CHANGES = [
    ("Europe/Madrid", "2026-03-29", "30 2 * * *", ["03:00+02:00"]),
    ("Europe/Madrid", "2026-03-29", "0,30 2 * * *", ["03:00+02:00"]),
    ("Europe/Madrid", "2026-03-29", "30 * * * *", ["00:30+01:00", "01:30+01:00", "03:30+02:00"]),
    ("Europe/Madrid", "2026-10-25", "30 2 * * *", ["02:30+02:00"]),
    ("Europe/Madrid", "2026-10-25", "30 1-3 * * *", ["01:30+02:00", "02:30+02:00", "03:30+01:00"]),
    ("Europe/Madrid", "2026-10-25", "*/45 2 * * *", [
        "02:00+02:00", "02:45+02:00", "02:00+01:00", "02:45+01:00"
    ]),
    ("America/New_York", "2026-03-08", "15 2 * * *", ["03:00-04:00"]),
    ("America/New_York", "2026-11-01", "15 1 * * *", ["01:15-04:00"]),
    ("America/New_York", "2026-11-01", "@hourly", [
        "00:00-04:00", "01:00-04:00", "01:00-05:00", "02:00-05:00", "03:00-05:00"
    ]),
    ("America/Santiago", "2026-09-06", "@daily", ["01:00-03:00"]),
    ("Australia/Lord_Howe", "2026-10-04", "15 2 * * *", ["02:30+11:00"]),
    ("Australia/Lord_Howe", "2026-04-05", "45 1 * * *", ["01:45+11:00"]),
]  # fmt: skip


@pytest.mark.parametrize(("zone", "day", "cron", "expected"), CHANGES)
def test_the_hours_that_daylight_saving_skips_or_repeats(zone, day, cron, expected):
    midnight = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone))
    start, end = int(midnight.timestamp()) - 60, int(midnight.replace(hour=4).timestamp())

    def published(missed, looks):
        schedule, last, ticks = Schedule(cron, ticked, zone, None, missed), start, []
        for now in looks:
            owed, last = schedule.owed(last, now + 0.25)
            ticks += owed
        return [tick.isoformat(timespec="minutes").removeprefix(f"{day}T") for tick in ticks]

    for missed in ("latest", "all", "skip"):
        assert published(missed, range(start, end, 60)) == expected
    # After an outage that ends at any time in the night.
    for now in range(start + 60, end, 300):
        due = [t for t in expected if datetime.fromisoformat(f"{day}T{t}").timestamp() <= now]
        assert (published("all", [now]), published("latest", [now])) == (due, due[-1:])


async def awaited(tick):
    return Ping(1)


@pytest.mark.parametrize(
    ("cron", "event", "options", "fix"),
    [
        ("0 3 * *", Ping(1), {}, "not a cron expression"),
        ("61 3 * * *", Ping(1), {}, "not a cron expression"),
        ("0 0 30 2 *", Ping(1), {}, "not a cron expression"),
        ("@reboot", Ping(1), {}, "not a cron expression"),
        (timedelta(hours=1), Ping(1), {}, "not a cron expression"),
        ("@daily", Ping, {}, "not its class"),
        ("@daily", {"n": 1}, {}, "publishes an event"),
        ("@daily", lambda tick: Ping(1), {}, "needs a name="),
        ("@daily", lambda: Ping(1), {"name": "ping"}, "tick"),
        ("@daily", awaited, {}, "plain def"),
        ("@daily", Ping(1), {"tz": "Europe/Atlantis"}, "not a time zone"),
        ("@daily", Ping(1), {"tz": None}, "not a time zone"),
        ("@daily", Ping(1), {"missed": "never"}, "missed must be"),
        ("@daily", Ping(1), {"name": "taken"}, "already a schedule"),
    ],
)
def test_a_wrong_schedule(cron, event, options, fix):
    handlers = recado.Handlers()
    handlers.schedule("@hourly", Ping(0), name="taken", tz=UTC)

    with pytest.raises(recado.ConfigurationError, match=fix):
        handlers.schedule(cron, event, **options)


def test_a_changed_expression_finds_no_tick_in_the_time_that_workers_ran(shop):
    before, after = shop.new_bus(), shop.new_bus()
    before.schedule(daily(hours_ago=5)[0], ticked)
    after.schedule(daily(hours_ago=4)[0], ticked)
    before.drain()
    go_back(shop, 4.5 * 3600)  # its last tick is behind it, and the new expression's is ahead
    before.drain()

    after.drain()

    assert shop.messages() == []


def test_its_function_runs_off_the_event_loop_so_that_it_may_block(shop):
    def make(tick):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return Ping(1)

    shop.bus.schedule(daily(hours_ago=4)[0], make)
    shop.bus.drain()
    go_back(shop, DAY)
    shop.bus.drain()

    assert len(shop.messages()) == 1
