"""For Django's runner and for pytest. Each test would see what another left behind."""

from asgiref.sync import sync_to_async
from django.db import connections, transaction
from django.test import TestCase, TransactionTestCase
from till.handlers import Stock
from till.models import Awaited, Copied, Loose, Sold, notes, publish

import recado
from recado.integrations.django import bus
from recado.integrations.django.testing import KitMixin, kit_for


class Shared(KitMixin):
    databases = ("default", "the-books")

    def setUp(self):
        assert self.recado_kit.published() == kit_for("the-books").published() == []
        assert notes() == notes("the-books") == []

    def test_writes_and_callbacks_happen_once(self):
        publish(Sold("tea"))
        assert self.recado_kit.drain(twice=True) == 1
        assert notes() == ["tea", "tea committed"]

    def test_a_failure_is_raised_and_undone_until_the_resource_is_replaced(self):
        publish(Sold("bad"))
        with self.assertRaisesMessage(recado.PermanentError, "bad"):
            self.recado_kit.drain()
        assert notes() == []
        self.recado_kit.provide(Stock, Stock(has_all=True))
        self.recado_kit.drain()
        assert notes() == ["bad", "bad committed"]

    def test_handlers_outside_the_transaction_share_the_tests_connections(self):
        publish(Loose("a"), Awaited("b"), Copied("c"))
        self.recado_kit.drain()
        assert (notes(), notes("the-books")) == (["a loose", "b awaited"], ["c copied"])

    async def test_from_an_async_test(self):
        await sync_to_async(publish)(Awaited("a"), Sold("b"))
        await sync_to_async(self.recado_kit.drain)()
        assert await sync_to_async(notes)() == ["a awaited", "b", "b committed"]

    def test_each_database_has_its_own_bus(self):
        publish(Sold("tea"), using="the-books")
        with transaction.atomic("the-books"), self.assertRaises(recado.PublishError):
            bus.publish(connections["the-books"], Sold("tea"))
        assert (self.recado_kit.drain(), kit_for("the-books").drain()) == (0, 1)
        assert notes("the-books") == ["tea entered"]


class RollingBack(Shared, TestCase):
    def test_the_tests_own_callbacks_are_left_alone(self):
        with self.captureOnCommitCallbacks() as callbacks:
            transaction.on_commit(self.fail)
            publish(Sold("tea"))
            self.recado_kit.drain()
        assert callbacks == [self.fail]


class Committing(Shared, TransactionTestCase):
    pass


class CommittingWithFewApps(Shared, TransactionTestCase):
    available_apps = ("till",)
