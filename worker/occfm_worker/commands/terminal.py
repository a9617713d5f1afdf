"""Text for the terminal, in which users' text stays text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from occfm_worker.wording import printable

_LEAST_WIDTH = 110
"""So that an interval stays on one line."""


def plain(text: str, style: str = "") -> Text:
    """Text that neither rich nor the terminal can take for markup or a control sequence."""
    return Text(printable(text), style)


def text_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table whose cells are taken for neither markup nor control sequences."""
    first, *others = headings
    columns = [Column(first, overflow="fold"), *(Column(heading, justify="right") for heading in others)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(text if text.isprintable() else repr(text)) for text in map(str, row)))
    return table


def table_console() -> Console:
    """A console that is wide enough for the tables, whatever the terminal's width."""
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, _LEAST_WIDTH)
    return console
