from sqlalchemy.orm import Session

import recado
from shop.database import Order
from shop.events import OrderFailed, OrderPaid
from shop.services import Mailer
from shop.tenancy import tenant

handlers = recado.Handlers()


@handlers.subscribe("mail")
def tell_the_customer(event: OrderPaid | OrderFailed, db: Session, mailer: Mailer) -> None:
    order = db.get_one(Order, event.order_id)
    news = "is paid" if isinstance(event, OrderPaid) else "could not be paid"
    mailer.send(order.email, f"Your order at {tenant.get()} {news}.")
