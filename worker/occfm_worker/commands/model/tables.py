"""Tables for the terminal, in which users' text stays text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

_LEAST_WIDTH = 110
"""So that an interval stays on one line."""


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    first, *others = header
    columns = [Column(first, overflow="fold"), *(Column(name, justify="right") for name in others)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(text if text.isprintable() else repr(text) for text in map(str, row)))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, _LEAST_WIDTH)
    console.print(table)
