from sqlalchemy import func, select
from sqlalchemy.orm import Session

import recado
from shop.database import Order
from shop.events import ReportDue
from shop.services import Mailer

handlers = recado.Handlers()
handlers.schedule("0 3 * * *", ReportDue(), tz="Europe/Madrid")


@handlers.subscribe("reports")
def report(event: ReportDue, db: Session, mailer: Mailer) -> None:
    totals = select(Order.tenant, func.sum(Order.cents)).filter_by(status="paid")
    for name, cents in db.execute(totals.group_by(Order.tenant)):
        mailer.send(f"owner@{name}.example", f"Sales so far: {cents / 100:.2f} EUR.")
