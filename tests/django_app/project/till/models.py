from dataclasses import dataclass

from django.db import connections, models, transaction

import recado
from recado.integrations.django import bus, bus_for


class Note(models.Model):
    text = models.TextField()


@dataclass
class Text:
    text: str


@recado.event("till.sold", key="text")
class Sold(Text):
    pass


@recado.event("till.loose")
class Loose(Text):
    pass


@recado.event("till.awaited")
class Awaited(Text):
    pass


@recado.event("till.copied")
class Copied(Text):
    pass


def publish(*events, using="default"):
    with transaction.atomic(using):
        (bus if using == "default" else bus_for(using)).publish(connections[using], *events)


def note(text, using="default"):
    Note.objects.using(using).create(text=text)


def notes(using="default"):
    return sorted(Note.objects.using(using).values_list("text", flat=True))
