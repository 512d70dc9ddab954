"""Stand-ins for a payment provider and a mail server."""

from collections.abc import Iterator

import recado


class Bank:
    def charge(self, cents: int, idempotency_key: str) -> None:
        if cents > 100_000:
            raise recado.PermanentError("The card was declined.")


class Mailer:
    def send(self, to: str, text: str) -> None:
        print(f"To {to}: {text}\n", end="")


def resources() -> Iterator[tuple[Bank, Mailer]]:
    yield Bank(), Mailer()
