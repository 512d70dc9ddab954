"""For pytest."""

from datetime import timedelta

from .models import Ticket


def test_an_order_is_cooked_once_under_its_request_id(client, recado_kit):
    form = {"dish": "paella", "email": "ana@example.com"}
    client.post("/orders", form, headers={"X-Request-Id": "r1"})
    recado_kit.drain(twice=True)
    assert Ticket.objects.get().request_id == "r1"


def test_the_rail_is_cleared_every_night(recado_kit):
    Ticket.objects.create(order_id=1)
    recado_kit.advance(timedelta(hours=25))
    recado_kit.drain()
    assert Ticket.objects.get().archived
