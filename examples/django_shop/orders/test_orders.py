"""For either runner."""

from django.core import mail
from django.test import TestCase

from recado.integrations.django.testing import KitMixin

from .events import OrderPlaced
from .models import Order


class OrderTests(KitMixin, TestCase):
    def order(self, dish):
        form = {"dish": dish, "email": "ana@example.com"}
        return self.client.post("/orders", form, headers={"X-Request-Id": "r1"}).json()["id"]

    def test_an_order_is_announced(self):
        order_id = self.order("paella")
        self.assertEqual(self.recado_kit.published(OrderPlaced), [OrderPlaced(order_id, "paella")])

    def test_an_order_that_cannot_be_made_gets_one_apology(self):
        self.order("sushi")
        self.recado_kit.drain(twice=True, raise_errors=False)

        self.assertIn("no sushi", Order.objects.get().failure)
        self.assertEqual([email.to for email in mail.outbox], [["ana@example.com"]])
        self.assertEqual(self.recado_kit.published()[-1].headers, {"request_id": "r1"})
