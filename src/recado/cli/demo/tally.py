"""What happened, counted from the restaurant's own tables and from nothing that recado says."""

from dataclasses import dataclass

from recado.cli.demo.databases import Connection, execute


@dataclass(frozen=True)
class Tally:
    placed: int
    handled: int
    lost: int
    doubled: int
    out_of_order: int

    @property
    def flawless(self) -> bool:
        return not (self.lost or self.doubled or self.out_of_order)


def progress(db: Connection) -> tuple[int, int]:
    """How many orders are placed, and how many handled, so far."""
    [(placed, handled)] = execute(
        db, "SELECT (SELECT count(*) FROM orders), (SELECT count(DISTINCT order_id) FROM tickets)"
    )
    db.commit()
    return placed, handled


def count(db: Connection) -> Tally:
    orders = {order_id for (order_id,) in execute(db, "SELECT id FROM orders")}
    handled: set[int] = set()
    newest: dict[int, int] = {}
    doubled = out_of_order = 0
    for order_id, customer in execute(db, "SELECT order_id, customer FROM tickets ORDER BY id"):
        if order_id in handled:
            doubled += 1  # a repeat is late too, but is held against its version only once
        elif order_id < newest.get(customer, 0):
            out_of_order += 1
        else:
            newest[customer] = order_id
        handled.add(order_id)
    db.commit()
    return Tally(len(orders), len(handled), len(orders - handled), doubled, out_of_order)
