"""The buses as TARGETs of the command line, which a new worker process can import too."""

import django
from django.apps import apps

from recado.integrations.django.buses import all_buses
from recado.messaging.bus import Bus


def target_of(bus: Bus) -> str:
    # By position, since an alias need not be a Python name.
    return f"{__name__}:bus_{list(all_buses().values()).index(bus)}"


def __getattr__(name: str) -> Bus:
    if not name.startswith("bus_"):
        raise AttributeError(name)
    if not apps.ready:
        django.setup()
    return list(all_buses().values())[int(name.removeprefix("bus_"))]
