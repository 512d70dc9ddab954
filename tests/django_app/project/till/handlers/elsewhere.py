"""Handlers that use Django's own connections."""

from django.db import connection, transaction

import recado
from till.models import Awaited, Copied, Loose, Note, note

handlers = recado.Handlers()
settings = {"concurrency": 1, "redeliver": recado.Redelivery(attempts=3, base=0)}


@handlers.subscribe("loose", atomic=False, **settings)
def loose(event: Loose) -> None:
    with transaction.atomic():
        transaction.on_commit(lambda: note(f"{event.text} loose"))
    if event.text == "bad":
        raise recado.PermanentError(f"in a transaction: {connection.in_atomic_block}")


@handlers.subscribe("awaited", **settings)
async def awaited(event: Awaited) -> None:
    await Note.objects.acreate(text=f"{event.text} awaited")


@handlers.subscribe("copies", **settings)
def copy(event: Copied) -> None:
    note(f"{event.text} copied", using="the-books")
