from dataclasses import dataclass

import recado


def in_cents(payload: dict) -> dict:
    """Version 1 had the price in euros."""
    return {"order_id": payload["order_id"], "cents": round(payload["euros"] * 100)}


@recado.event("orders.placed", key="order_id", version=2, upgrade={1: in_cents})
@dataclass
class OrderPlaced:
    order_id: int
    cents: int


@recado.event("orders.paid", key="order_id")
@dataclass
class OrderPaid:
    order_id: int


@recado.event("orders.failed", key="order_id")
@dataclass
class OrderFailed:
    order_id: int


@recado.event("reports.due")
@dataclass
class ReportDue:
    pass
