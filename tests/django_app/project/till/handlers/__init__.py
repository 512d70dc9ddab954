from django.db import transaction

import recado
from recado.integrations.django import bus
from till.models import Sold, note

from . import elsewhere  # noqa: F401


class Stock:
    def __init__(self, has_all=False):
        self.has_all = has_all


def lifespan():
    yield Stock()


@bus.subscribe("sales")
def sell(event: Sold, stock: Stock) -> None:
    note(event.text)
    transaction.on_commit(lambda: note(f"{event.text} committed"))
    if event.text.startswith("bad") and not stock.has_all:
        raise recado.PermanentError(f"<b>no</b> {event.text}")
    if event.text == "callback":
        transaction.on_commit(lambda: 1 / 0)
