from django.core.mail import send_mail
from django.db import transaction

from recado.integrations.django import bus

from .events import OrderFailed
from .models import Order


@bus.subscribe("apologies")
def apologise(event: OrderFailed) -> None:
    order = Order.objects.get(id=event.order_id)
    order.failure = event.reason
    order.save()
    text = f"We could not make your {order.dish}."
    transaction.on_commit(lambda: send_mail("Sorry", text, None, [order.email]))
