"""Turning TARGET into a bus or a database."""

import inspect
import os
import re
import sys
from importlib import import_module
from typing import Annotated

import typer

from recado.errors import ConfigurationError
from recado.messaging.bus import Bus
from recado.operations import Operator

Target = Annotated[
    str,
    typer.Argument(
        help="A bus, as module:name or module:function(), or a database URL.", show_default=False
    ),
]


def operator_for(target: str) -> Operator:
    return Operator(target if "://" in target else import_bus(target))


def import_bus(target: str) -> Bus:
    # The target is not quoted back: a mistyped URL may hold a password.
    found = re.fullmatch(r"(?:\./)?(\w[\w./-]*?)(?:\.py)?(?::([\w.]+))?(\(\))?", target.strip())
    if found is None:
        raise ConfigurationError("Name the bus as module:name, for example app:bus.")
    module, path = found[1].replace("/", "."), found[2] or "bus"
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        bus: object = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the application's own import, whose traceback its author needs
        raise ConfigurationError(
            f"There is no module {module!r} in {os.getcwd()} or on the path."
        ) from None
    for name in path.split("."):
        if not hasattr(bus, name):
            raise ConfigurationError(f"The module {module!r} has no {path!r}.")
        bus = getattr(bus, name)
    if found[3] and callable(bus):
        bus, path = bus(), f"{path}()"
    elif inspect.isroutine(bus):
        raise ConfigurationError(
            f"{module}:{path} is a function. To call it, write '{module}:{path}()', or give "
            "`recado run` --factory."
        )
    if not isinstance(bus, Bus):
        raise ConfigurationError(f"{module}:{path} is a {type(bus).__name__}, not a recado.Bus.")
    return bus
