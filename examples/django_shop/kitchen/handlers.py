from dataclasses import dataclass

from django.db import connection
from orders.events import OrderFailed, OrderPlaced
from shop.request_ids import request_id

import recado
from recado.integrations.django import bus

from .models import Ticket

MENU = {"paella", "tortilla"}


@recado.event("kitchen.closed")
@dataclass
class KitchenClosed:
    pass


def give_up(event: OrderPlaced, message: recado.Message) -> None:
    bus.publish(connection, OrderFailed(event.order_id, message.error))


@bus.subscribe("kitchen", when_dead=give_up)
def cook(event: OrderPlaced) -> None:
    if event.dish not in MENU:
        raise recado.PermanentError(f"There is no {event.dish} on the menu.")
    Ticket.objects.create(order_id=event.order_id, request_id=request_id.get())


@bus.subscribe("kitchen")
def clear_the_rail(event: KitchenClosed) -> None:
    Ticket.objects.filter(archived=False).update(archived=True)


bus.schedule("0 3 * * *", KitchenClosed(), tz="Europe/Madrid")
