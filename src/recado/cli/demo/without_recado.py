"""The restaurant as it is usually written: commit, then publish; do the work, then acknowledge.

The queue gives what a well-configured broker gives: it is durable, first in first out, and
delivers again whatever is not acknowledged in time. It never loses a message. All that goes wrong
here goes wrong between two commits, and nothing is done to widen that gap or to aim at it.
"""

import time
from dataclasses import dataclass

from recado.cli.demo import restaurant
from recado.cli.demo.databases import connect, create_table, execute
from recado.cli.demo.restaurant import OrderPlaced


@dataclass(frozen=True)
class WithoutRecado:
    url: str
    queue_url: str

    def prepare(self) -> None:
        restaurant.create_tables(self.url)
        Queue.create(self.queue_url)

    def shop(self, total: int) -> None:
        db, queue = connect(self.url), Queue(self.queue_url)
        for order in restaurant.arriving_orders(db, total):
            restaurant.save_order(db, order)
            db.commit()
            queue.publish(order)  # killed just before this, the order is lost

    def kitchen(self, until_done: bool) -> None:
        db, queue = connect(self.url), Queue(self.queue_url)
        while not (until_done and queue.is_empty()):
            if order := queue.receive():
                restaurant.write_ticket(db, order)
                db.commit()
                queue.acknowledge(order)  # killed just before this, the order is cooked twice
            else:
                time.sleep(0.005)


class Queue:
    """Stands in for a broker, in a database of its own, so that the demo needs no server."""

    def __init__(self, url: str) -> None:
        self._db = connect(url)

    @staticmethod
    def create(url: str) -> None:
        create_table(url, "queue", "customer INTEGER, hidden_until DOUBLE PRECISION")

    def publish(self, order: OrderPlaced) -> None:
        self._run("INSERT INTO queue VALUES (?, ?, 0)", order.order_id, order.customer)

    def receive(self) -> OrderPlaced | None:
        now = time.time()
        oldest = "SELECT id, customer FROM queue WHERE hidden_until < ? ORDER BY id LIMIT 1"
        hide = "UPDATE queue SET hidden_until = ? WHERE id = ? AND hidden_until < ? RETURNING id"
        while rows := self._run(oldest, now):
            order = OrderPlaced(*rows[0])
            if self._run(hide, now + restaurant.LEASE, order.order_id, now):
                return order
        return None

    def acknowledge(self, order: OrderPlaced) -> None:
        self._run("DELETE FROM queue WHERE id = ?", order.order_id)

    def is_empty(self) -> bool:
        return not self._run("SELECT id FROM queue LIMIT 1")

    def _run(self, sql: str, *values: object) -> list[tuple[int, ...]]:
        rows = execute(self._db, sql, *values)
        self._db.commit()
        return rows
