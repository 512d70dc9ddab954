"""The project's buses: one for each database that the settings name."""

from functools import cache

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.connection import ConnectionProxy

from recado.errors import ConfigurationError
from recado.integrations.django import conf
from recado.integrations.django.upkeep import Upkeep
from recado.messaging.bus import Bus


def bus_for(alias: str | None = None) -> Bus:
    """The bus on one of RECADO["DATABASES"]: by default, the first."""
    buses = all_buses()
    if alias is None:
        return next(iter(buses.values()))
    if alias not in buses:
        raise ImproperlyConfigured(
            f'There is no bus on the database {alias!r}. RECADO["DATABASES"] has: '
            f"{', '.join(buses)}."
        )
    return buses[alias]


@cache
def all_buses() -> dict[str, Bus]:
    buses = {}
    for alias, arguments in conf.read().buses.items():
        arguments.pop("lifespan", None)  # it may import models, so it waits until apps are ready
        try:
            buses[alias] = Bus(ConnectionProxy(connections, alias), **arguments)
        except ConfigurationError as error:
            raise ImproperlyConfigured(f"RECADO, on the database {alias!r}: {error}") from None
        buses[alias]._hooks.append(Upkeep())
    return buses
