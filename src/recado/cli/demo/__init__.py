"""`recado demo`: one restaurant, written with and without recado, and killed over and over.

Read `with_recado.py` beside `without_recado.py`; what they share is in `restaurant.py`.
"""

from typing import Annotated

import typer


def demo(
    orders: Annotated[int, typer.Option(min=1, help="How many orders to place.")] = 3000,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="A PostgreSQL server to use instead of SQLite. "
            "The demo creates databases of its own there, and drops them.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the counts.")] = False,
) -> None:
    """Place and handle orders while the processes are killed, then count what went wrong."""
    # Imported here, so that the other commands do not pay for it.
    from recado.cli.demo.command import perform

    raise typer.Exit(perform(orders, database, as_json=as_json))
