"""The processes that run one version of the restaurant, and their deaths."""

import logging
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Protocol

from recado.errors import RecadoError

ROLES = ("shop", "kitchen 1", "kitchen 2")


class Version(Protocol):
    @property
    def url(self) -> str: ...
    def prepare(self) -> None: ...
    def shop(self, total: int) -> None: ...
    def kitchen(self, until_done: bool) -> None: ...


def stop_signals() -> tuple[signal.Signals, ...]:
    return signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def start_fork_server(modules: list[str]) -> None:
    """Import `modules` once, so that a new process spends its short life working."""
    multiprocessing.set_forkserver_preload(modules)
    # Ctrl-C goes to the whole group. The children inherit this, and leave it to the parent.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in stop_signals()}
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Crew:
    """A shop and two kitchens. A process that is killed is replaced at once."""

    def __init__(self, version: Version, orders: int) -> None:
        self.kills = 0
        self._version = version
        self._orders = orders
        self._closing = False
        self._processes: dict[str, BaseProcess] = {}

    def start(self) -> None:
        for role in ROLES:
            self._start(role)

    @property
    def is_open(self) -> bool:
        return self._processes["shop"].is_alive()

    def kill(self, role: str) -> None:
        process = self._processes[role]
        process.kill()
        process.join()
        if process.exitcode == -signal.SIGKILL:  # or else it ended by itself, just in time
            self.kills += 1
            self._start(role)

    def finished(self) -> bool:
        """Whether all the work is done. Once the shop is, the kitchens clear what is left."""
        for role, process in self._processes.items():
            if process.exitcode:
                raise RecadoError(f"The demo's {role} failed, with status {process.exitcode}.")
        if not self._closing and self._processes["shop"].exitcode == 0:
            self.stop()
            self._closing = True
            for role in ROLES[1:]:
                self.kills += 1
                self._start(role)
        return all(process.exitcode == 0 for process in self._processes.values())

    def stop(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.join()

    def _start(self, role: str) -> None:
        if role == "shop":
            work = partial(self._version.shop, self._orders)
        else:
            work = partial(self._version.kitchen, self._closing)
        process = multiprocessing.get_context("forkserver").Process(target=_live, args=(work,))
        process.start()
        self._processes[role] = process


def _live(work: Callable[[], None]) -> None:
    # Each take-over is logged as a warning, and there will be dozens.
    logging.getLogger("recado").setLevel(logging.ERROR)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    work()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
