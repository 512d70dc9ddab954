"""The business that both versions share: a shop saves orders, and kitchens write tickets."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import recado
from recado.cli.demo.databases import Connection, create_table, execute

CUSTOMERS = 100
ORDERS_PER_SECOND = 300

LEASE = 1.0
"""How long a dead kitchen's messages wait for another. Short, so that nobody has to watch it."""


@recado.event("orders.placed", key="customer")
@dataclass
class OrderPlaced:
    order_id: int
    customer: int


def create_tables(url: str) -> None:
    create_table(url, "orders", "customer INTEGER NOT NULL")
    # No unique constraint: like a charge or a stock count, a ticket does not notice a repeat.
    create_table(url, "tickets", "order_id INTEGER NOT NULL, customer INTEGER NOT NULL")


def arriving_orders(db: Connection, total: int) -> Iterator[OrderPlaced]:
    """The orders that are not saved yet, at a steady pace."""
    [(saved,)] = execute(db, "SELECT count(*) FROM orders")
    db.commit()
    due = time.monotonic()
    for order_id in range(saved + 1, total + 1):
        yield OrderPlaced(order_id, customer=order_id % CUSTOMERS)
        due += 1 / ORDERS_PER_SECOND
        time.sleep(max(0, due - time.monotonic()))


def save_order(db: Connection, order: OrderPlaced) -> None:
    execute(db, "INSERT INTO orders (id, customer) VALUES (?, ?)", order.order_id, order.customer)


def write_ticket(db: Connection, order: OrderPlaced) -> None:
    sql = "INSERT INTO tickets (order_id, customer) VALUES (?, ?)"
    execute(db, sql, order.order_id, order.customer)
