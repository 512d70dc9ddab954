"""System checks: what would otherwise show only once a worker runs."""

from collections.abc import Iterator
from typing import Any

from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from recado.core.database import IN_MEMORY
from recado.errors import ConfigurationError
from recado.integrations.django.buses import all_buses
from recado.messaging.bus import Bus
from recado.messaging.resources import Resources
from recado.messaging.routing import Router


def check_buses(**_: Any) -> list[CheckMessage]:
    try:
        buses = all_buses()
    except ImproperlyConfigured as error:
        return [Error(str(error), id="recado.E001")]
    return [problem for alias, bus in buses.items() for problem in _problems(alias, bus)]


def _problems(alias: str, bus: Bus) -> Iterator[CheckMessage]:
    if not router.allow_migrate(alias, "recado"):
        yield Error(
            f"A router keeps recado's tables out of the database {alias!r}, which has a bus.",
            hint='Have allow_migrate() allow the app "recado" there, or set RECADO["DATABASES"].',
            id="recado.E002",
        )
    if bus._lifespan is None:  # what one provides is known only once it has been entered
        for subscription in bus._subscriptions.values():
            try:
                Router(subscription, bus._database, bus._hooks, Resources(bus))
            except ConfigurationError as error:
                problem = str(error).replace("Bus(lifespan=...)", 'RECADO["LIFESPAN"]')
                yield Error(problem, id="recado.E003")
    if bus._database.dialect == "sqlite" and bus._database.location != IN_MEMORY:
        mode = connections[alias].settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
        if mode.upper() == "DEFERRED":
            yield Warning(
                f"While a worker writes to {alias!r}, a transaction that reads before it writes "
                'can fail at once with "database is locked".',
                hint='Add "transaction_mode": "IMMEDIATE" to the OPTIONS of that database.',
                id="recado.W001",
            )
