import recado
from shop import mail, payments, reports, services, tenancy
from shop.database import SessionLocal, engine


def make_bus() -> recado.Bus:
    bus = recado.Bus(engine, service="shop", sessions=SessionLocal, lifespan=services.resources)
    bus.include(payments.handlers, mail.handlers, reports.handlers)
    bus.carry(tenancy.tenant)
    return bus
