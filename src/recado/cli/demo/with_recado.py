"""The restaurant with recado: a message commits with its order, and is done with its ticket."""

import threading
from dataclasses import dataclass

import recado
from recado.cli.demo import restaurant
from recado.cli.demo.databases import connect, handle_type
from recado.cli.demo.restaurant import OrderPlaced


@dataclass(frozen=True)
class WithRecado:
    url: str

    def prepare(self) -> None:
        restaurant.create_tables(self.url)
        recado.Bus(self.url, service="shop").migrate()

    def shop(self, total: int) -> None:
        bus = recado.Bus(self.url, service="shop")
        db = connect(self.url)
        for order in restaurant.arriving_orders(db, total):
            restaurant.save_order(db, order)
            bus.publish(db, order)
            db.commit()

    def kitchen(self, until_done: bool) -> None:
        bus = recado.Bus(self.url, service="kitchen", lease=restaurant.LEASE)
        handle = handle_type(self.url)

        @bus.subscribe("cook")
        def cook(order: OrderPlaced, db: handle) -> None:  # type: ignore[valid-type]
            restaurant.write_ticket(db, order)

        if until_done:
            bus.drain()
        else:
            with bus.running():
                threading.Event().wait()
