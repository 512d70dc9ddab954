"""Values come back as they went in, or are refused when they are published."""

import dataclasses
import enum
import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest

import recado
from tests.shop import Ping, Placed, Shop, collect


class Size(enum.Enum):
    LARGE = "large"


class Level(enum.IntEnum):
    HIGH = 3


@dataclasses.dataclass
class Line:
    price: Decimal
    photo: bytes


VALUES = {
    "decimal": (Decimal, Decimal("12345678901234567890.100")),
    "uuid": (UUID, UUID("0f8fad5b-d9cb-469f-a165-70867728950e")),
    "utc": (datetime, datetime(2030, 1, 2, 3, 4, 5, 678901, UTC)),
    "repeated_hour": (datetime, datetime(2030, 10, 27, 2, 30, 0, 0, ZoneInfo("CET"), fold=1)),
    "naive": (datetime, datetime(2030, 1, 2, 3, 4, 5, 6)),
    "day": (date, date(2030, 1, 2)),
    "hour": (time, time(23, 59, 1)),
    "duration": (timedelta, timedelta(days=2, microseconds=5)),
    "binary": (bytes, bytes(range(256))),
    "size": (Size, Size.LARGE),
    "level": (Level, Level.HIGH),
    "text": (str, "pão de açúcar 🍞 \u0000 \\u0000 null '\"%s :x $1 \n"),
    "huge": (int, 2**70 + 1),
    "fraction": (float, 0.1 + 0.2),
    "nothing": (int | None, None),
    "lines": (list[Line], [Line(Decimal("1.50"), b"\xff\x00")]),
    "by_number": (dict[int, tuple[str, bool]], {1: ("a", True)}),
}


def make_class(kind, fields):
    if kind == "dataclass":
        return dataclasses.make_dataclass("Event", fields.items())
    if kind == "attrs":
        return attrs.define(type("Event", (), {"__annotations__": fields}))
    if kind == "msgspec":
        return msgspec.defstruct("Event", list(fields.items()))
    return pydantic.create_model("Event", **{name: (hint, ...) for name, hint in fields.items()})


@pytest.fixture(params=["dataclass", "attrs", "msgspec", "pydantic"])
def event_with(request):
    return lambda **fields: recado.event("things.happened")(make_class(request.param, fields))


@pytest.fixture
def shop(sqlite_url):
    return Shop(sqlite_url)


def round_trip(shop, event):
    seen = collect(shop.bus, "kitchen", type(event))
    shop.publish(event)
    shop.bus.drain()
    [received] = seen
    return received


def test_every_value_comes_back_as_it_went_in(database_url, event_with):
    event = event_with(**{name: hint for name, (hint, _) in VALUES.items()})

    received = round_trip(Shop(database_url), event(**{n: v for n, (_, v) in VALUES.items()}))

    for name, (_, sent) in VALUES.items():
        value = getattr(received, name)
        assert type(value) is type(sent), name
        if isinstance(sent, datetime | Decimal):
            assert str(value) == str(sent), name  # the same offset, the same digits
        else:
            assert value == sent, name


@pytest.mark.parametrize("reader", ["dataclass", "pydantic"])
def test_another_service_reads_it_with_another_kind_of_class(shop, event_with, reader):
    fields = {name: hint for name, (hint, _) in VALUES.items() if name != "repeated_hour"}
    values = {name: VALUES[name][1] for name in fields}
    theirs, other = recado.event("things.happened")(make_class(reader, fields)), shop.new_bus("b")
    seen = collect(other, "kitchen", theirs)

    shop.publish(event_with(**fields)(**values))
    other.drain()

    assert seen == [theirs(**values)]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (float, math.nan),
        (float | None, math.nan),
        (float | None, -math.inf),
        (dict[str, Any], {"deep": [math.nan]}),
        (Any, Decimal("1.5")),
        (Any, object()),
        (Any, "\ud800"),
    ],
    ids=["nan", "optional nan", "infinity", "nested nan", "untyped", "object", "surrogate"],
)
def test_a_value_that_cannot_come_back_is_refused(shop, event_with, hint, value):
    event = event_with(amount=hint)(amount=value)

    with shop.transaction() as db, pytest.raises(recado.PublishError, match="Event"):
        shop.bus.publish(db, Ping(1), event)

    assert shop.operator.status()["outbox"]["pending"] == 0


def test_a_value_of_the_wrong_type_is_refused_by_name(shop):
    with pytest.raises(recado.PublishError, match=r"\$\.n"):
        shop.publish(Ping("one"))


def test_a_private_attrs_field_is_not_dropped_silently(shop):
    @recado.event("things.happened")
    @attrs.define
    class Event:
        _secret: int = 0

    with pytest.raises(recado.PublishError, match="_secret"):
        shop.publish(Event(secret=5))


def test_pydantic_aliases_survive_inside_a_dataclass_too(shop):
    class Customer(pydantic.BaseModel):
        full_name: str = pydantic.Field("", alias="fullName")
        city: str = pydantic.Field("", validation_alias="in", serialization_alias="out")

    event = recado.event("things.happened")(make_class("dataclass", {"customer": Customer}))
    sent = event(Customer(**{"fullName": "Ana", "in": "Porto"}))

    assert round_trip(shop, sent) == sent


def test_an_unknown_field_is_ignored_and_a_misfit_is_dead_at_once(shop, event_with):
    newer = recado.event("things.happened")(make_class("dataclass", {"total": Any, "extra": int}))
    seen = collect(shop.bus, "kitchen", event_with(total=int))

    shop.publish(newer(1, 0), newer("lots", 0))
    shop.bus.drain()

    [letter] = shop.dead()
    assert [event.total for event in seen] == [1]
    assert "total" in letter["error"]
    assert letter["attempts"] == 1


def test_an_unknown_field_is_ignored_even_by_a_model_that_forbids_extras(shop):
    @recado.event("orders.placed")
    class Strict(pydantic.BaseModel, extra="forbid"):
        n: int

    seen = collect(shop.bus, "kitchen", Strict)
    shop.publish(Placed(order=1, n=2))
    shop.bus.drain()

    assert seen == [Strict(n=2)]
