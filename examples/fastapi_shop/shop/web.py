from collections.abc import Iterator
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header
from sqlalchemy import select
from sqlalchemy.orm import Session

from shop.bus import make_bus
from shop.database import Order, SessionLocal
from shop.events import OrderPlaced
from shop.tenancy import tenant


def open_session() -> Iterator[Session]:
    with SessionLocal() as db:
        yield db


# Async, because FastAPI runs a plain def on a copy of the context variables.
async def identify(x_tenant: Annotated[str, Header()]) -> None:
    tenant.set(x_tenant)


Db = Annotated[Session, Depends(open_session)]
app = FastAPI(dependencies=[Depends(identify)])
bus = make_bus()


@app.post("/orders", status_code=201)
def place_order(email: Annotated[str, Body()], cents: Annotated[int, Body(gt=0)], db: Db) -> int:
    db.add(order := Order(email=email, cents=cents))
    db.flush()
    bus.publish(db, OrderPlaced(order.id, cents))
    db.commit()
    return order.id


@app.get("/orders")
def list_orders(db: Db) -> dict[int, str]:
    orders = db.scalars(select(Order).filter_by(tenant=tenant.get()))
    return {order.id: order.status for order in orders}
