"""Finding each app's handlers."""

import sys
from importlib import import_module

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from recado.messaging.bus import Bus
from recado.messaging.registry import Handlers


def discover(name: str, bus: Bus) -> None:
    """Import each app's module `name`, and give `bus` the `Handlers` there that no bus has."""
    found = tuple(
        import_module(f"{app.name}.{name}").__name__ + "."
        for app in apps.get_app_configs()
        # Django's own `handlers` are about HTTP.
        if not app.name.startswith("django.") and module_has_submodule(app.module, name)
    )
    # In a package, also the modules that it has imported.
    for module in [
        module for path, module in list(sys.modules.items()) if f"{path}.".startswith(found)
    ]:
        for value in list(vars(module).values()):
            # Not isinstance(), which would evaluate a lazy object.
            if issubclass(type(value), Handlers) and not _reaches_a_bus(value):
                bus.include(value)
                value._discovered = True


def _reaches_a_bus(handlers: Handlers) -> bool:
    return isinstance(handlers, Bus) or any(map(_reaches_a_bus, handlers._included_in))
