"""The demo from start to finish: run the trial, show it, and choose the exit status."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from rich.console import Console
from rich.live import Live

from recado.cli.demo import display, tally, trial
from recado.cli.demo.crew import stop_signals
from recado.errors import ConfigurationError


def perform(orders: int, server: str | None, *, as_json: bool) -> int:
    if os.name != "posix":
        raise ConfigurationError("The demo needs SIGKILL and fork. On Windows, run it under WSL.")
    console = Console(quiet=as_json, highlight=False)
    store = "PostgreSQL" if server else "SQLite"
    with _noting_signals() as received, trial.set_up(orders, server) as sides:
        console.print(display.introduction(orders, store))
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for _ in trial.rounds(list(sides.values())):
                if received:
                    return 128 + received[0]
                live.update(display.progress(sides, orders), refresh=True)
        tallies = {name: tally.count(side.db) for name, side in sides.items()}
        kills = {name: side.crew.kills for name, side in sides.items()}

    console.print(display.result(tallies, kills))
    if as_json:
        report = {
            name.replace(" ", "_"): {**asdict(counts), "kills": kills[name]}
            for name, counts in tallies.items()
        }
        print(json.dumps({"store": store, **report}, indent=2))
    return 0 if tallies["with recado"].flawless else 1


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Note Ctrl-C instead of raising it, so that it can never land in the middle of clean-up."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in stop_signals()
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
