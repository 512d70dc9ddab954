"""The Django app. Add it to INSTALLED_APPS, set RECADO = {"SERVICE": ...}, and import `bus`."""

from recado.integrations.django.buses import bus_for
from recado.messaging.bus import Bus

__all__ = ["bus", "bus_for"]

bus: Bus
"""The bus on the first of RECADO["DATABASES"], which is "default" unless the settings say."""


def __getattr__(name: str) -> Bus:
    # Made when first asked for, so that a mistake in the settings can reach the system checks.
    if name == "bus":
        return bus_for()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
