from till.models import Sold, note

import recado
from recado.integrations.django import bus_for

handlers = recado.Handlers()
bus_for("the-books").include(handlers)


@handlers.subscribe("ledger")
def enter(event: Sold) -> None:
    note(f"{event.text} entered", using="the-books")
    if event.text.startswith("bad"):
        raise recado.PermanentError("unbalanced")
