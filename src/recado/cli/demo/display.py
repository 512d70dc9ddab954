"""What the demo shows: an introduction, live progress and the final count."""

from rich import box
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table

from recado.cli.demo.tally import Tally
from recado.cli.demo.trial import Side


def introduction(orders: int, store: str) -> str:
    return (
        f"A shop places [bold]{orders:,} orders[/] on {store}, and two kitchens cook them.\n"
        "Several times a second, one of those processes gets [bold red]kill -9[/].\n\n"
        "  [bold]with recado[/]     an order and its message commit together\n"
        "  [bold]without recado[/]  commit, then publish to a durable queue; cook, then ack\n"
    )


def progress(sides: dict[str, Side], orders: int) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    for name, side in sides.items():
        kills = f"[red]{side.crew.kills} kills[/]"
        for title, label, done, note in (
            (f"[bold]{name}[/]", "placed", side.placed, kills),
            ("", "handled", side.handled, ""),
        ):
            bar = ProgressBar(orders, done, width=28, complete_style="cyan")
            grid.add_row(title, label, bar, f"{done:>6,}", note)
    return grid


def result(tallies: dict[str, Tally], kills: dict[str, int]) -> RenderableType:
    table = Table(box=box.ROUNDED)
    table.add_column("")
    for name in tallies:
        table.add_column(name, justify="right")
    table.add_row("processes killed", *(f"{kills[name]:,}" for name in tallies), end_section=True)
    counts = tallies.values()
    table.add_row("placed", *(f"{tally.placed:,}" for tally in counts))
    table.add_row("handled", *(f"{tally.handled:,}" for tally in counts))
    table.add_row("lost", *(_faults(tally.lost) for tally in counts))
    table.add_row("doubled", *(_faults(tally.doubled) for tally in counts))
    table.add_row("out of order", *(_faults(tally.out_of_order) for tally in counts))
    legend = (
        "[dim]Counted from the orders and the kitchens' tickets. Lost: no ticket. Doubled: a\n"
        "second ticket. Out of order: cooked after the same customer's later order.[/]"
    )
    return Group(table, legend)


def _faults(count: int) -> str:
    return f"[bold red]{count:,}[/]" if count else "[bold green]0[/]"
