from dataclasses import dataclass
from datetime import timedelta

from shop.database import Order
from shop.events import OrderPaid, OrderPlaced
from shop.services import Bank

import recado


def order(client, cents, tenant="acme"):
    body = {"email": "ana@example.com", "cents": cents}
    return client.post("/orders", json=body, headers={"X-Tenant": tenant}).json()


def statuses(client):
    return list(client.get("/orders").json().values())


class FakeBank:
    def __init__(self, failures=0):
        self.failures = failures
        self.charges = {}

    def charge(self, cents, idempotency_key):
        if self.failures:
            self.failures -= 1
            raise ConnectionError
        self.charges[idempotency_key] = cents


def test_an_order_is_paid_and_its_customer_hears_from_the_right_tenant(client, recado_kit, mails):
    id = order(client, 950)
    assert recado_kit.published(OrderPlaced) == [OrderPlaced(id, 950)]
    order(client, 100, tenant="bolt")

    recado_kit.drain()

    assert statuses(client) == ["paid"]
    assert [text for _, text in mails] == [
        "Your order at acme is paid.",
        "Your order at bolt is paid.",
    ]


def test_a_crash_charges_nobody_twice(client, recado_kit):
    recado_kit.provide(Bank, bank := FakeBank())
    id = order(client, 950)

    recado_kit.drain(twice=True)

    assert list(bank.charges.values()) == [950]
    assert recado_kit.published(OrderPaid) == [OrderPaid(id)]


def test_a_charge_is_tried_again(client, recado_kit):
    recado_kit.provide(Bank, FakeBank(failures=1))
    order(client, 950)
    recado_kit.drain(raise_errors=False)

    recado_kit.advance(timedelta(minutes=1))
    recado_kit.drain()

    assert statuses(client) == ["paid"]


def test_a_declined_card_fails_the_order(client, recado_kit, mails):
    order(client, 500_000)

    recado_kit.drain(raise_errors=False)

    assert statuses(client) == ["failed"]
    assert mails == [("ana@example.com", "Your order at acme could not be paid.")]


def test_last_years_event_is_still_understood(db, recado_bus, recado_kit):
    @recado.event("orders.placed", key="order_id")
    @dataclass
    class OrderPlacedInEuros:
        order_id: int
        euros: float

    recado_kit.provide(Bank, bank := FakeBank())
    db.add(Order(id=-1, tenant="acme", email="ana@example.com", cents=950))
    recado_bus.publish(db, OrderPlacedInEuros(-1, 9.5), headers={"tenant": "acme"})

    recado_kit.drain()

    assert list(bank.charges.values()) == [950]


def test_owners_get_a_report_each_night(client, recado_kit, mails):
    order(client, 950)
    recado_kit.drain()

    recado_kit.advance(timedelta(hours=25))  # the longest that a day can be
    recado_kit.drain()

    assert mails[-1] == ("owner@acme.example", "Sales so far: 9.50 EUR.")
