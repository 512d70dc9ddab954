from dataclasses import dataclass

import recado


@recado.event("orders.placed", key="order_id")
@dataclass
class OrderPlaced:
    order_id: int
    dish: str


@recado.event("orders.failed", key="order_id")
@dataclass
class OrderFailed:
    order_id: int
    reason: str
