from sqlalchemy.orm import Session

import recado
from shop.database import Order
from shop.events import OrderFailed, OrderPaid, OrderPlaced
from shop.services import Bank

handlers = recado.Handlers()


def give_up(event: OrderPlaced, db: Session, bus: recado.Bus) -> None:
    db.get_one(Order, event.order_id).status = "failed"
    bus.publish(db, OrderFailed(event.order_id))


@handlers.subscribe("payments", when_dead=give_up)
def charge(event: OrderPlaced, message: recado.Message, bank: Bank, bus: recado.Bus) -> None:
    bank.charge(event.cents, message.idempotency_key("charge"))  # with no transaction open
    with message.transaction(Session) as db:
        db.get_one(Order, event.order_id).status = "paid"
        bus.publish(db, OrderPaid(event.order_id))
