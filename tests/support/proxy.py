"""A TCP proxy in front of PostgreSQL that breaks the way networks do."""

import socket
import struct
import threading
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit

from tests.support.servers import HOST, free_port, with_port


class Proxy:
    """Connect to `proxy.url` instead of `upstream`, then `cut()`, `swallow()` and `mend()`."""

    def __init__(self, upstream: str) -> None:
        parts = urlsplit(upstream)
        self._upstream = (parts.hostname or HOST, parts.port or 5432)
        self._listener = socket.create_server((HOST, free_port()))
        self._listener.settimeout(0.05)
        self.url = with_port(upstream, self._listener.getsockname()[1])
        self.turned_away = 0
        """How many connections were attempted while the proxy was broken."""
        self._lock = threading.Lock()
        self._state = "open"
        self._links: list[_Link] = []
        self._thread = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._reset_all("closed")
        self._thread.join()
        self._listener.close()

    def cut(self) -> None:
        """Reset every connection, and each new one until `mend()`."""
        self._reset_all("cut")

    def swallow(self) -> None:
        """Drop all bytes and tell neither end, like a firewall that has forgotten its flows.

        The connections that this touches stay dead after `mend()`: only new ones work.
        """
        with self._lock:
            self._state = "silent"
            for link in self._links:
                link.silent = True

    def mend(self) -> None:
        with self._lock:
            self._state = "open"

    def _reset_all(self, state: str) -> None:
        with self._lock:
            self._state = state
            for link in self._links:
                link.reset()
            self._links.clear()

    def _accept(self) -> None:
        while self._state != "closed":
            try:
                client, _ = self._listener.accept()
            except (TimeoutError, ConnectionAbortedError):
                continue
            with self._lock:
                self._admit(_Link(client))

    def _admit(self, link: "_Link") -> None:
        if self._state == "open":
            link.join(self._upstream)
        else:
            self.turned_away += 1
            if self._state != "silent":
                link.reset()
        self._links.append(link)


class _Link:
    """One client's connection, and its twin to the server."""

    def __init__(self, client: socket.socket) -> None:
        self.silent = False
        self._ends = [client]

    def join(self, upstream: tuple[str, int]) -> None:
        try:
            self._ends.append(socket.create_connection(upstream))
        except OSError:
            self.reset()
            return
        for source, sink in (self._ends, reversed(self._ends)):
            threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def reset(self) -> None:
        for end in self._ends:
            with suppress(OSError):
                # Closing with no time to linger sends RST rather than a polite FIN.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)  # wakes the thread that is reading
            end.close()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if not self.silent:
                    sink.sendall(data)
        if not self.silent:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
