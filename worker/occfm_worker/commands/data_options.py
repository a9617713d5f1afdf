"""The flags that describe a data file, for every command that reads one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from occfm_worker.datafiles.options import USUAL_DELAY, DataOptions
from occfm_worker.errors import UsageError

Data = Annotated[
    list[str] | None,
    typer.Option(
        "--data", metavar="PATH", help="A data file, a folder of them, a glob or a URL. Repeatable."
    ),
]
MoreData = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH]...", help="More of the same as --data.")
]
"""A shell turns `--data part-*` into one value of the flag and many arguments."""
EventCount = Annotated[
    int | None, typer.Option("--events", metavar="N", min=1, help="Stop after this many events.")
]

_COLUMNS = "Names, numbers or ranges, as in price,3,5-9."
_FLAGS = {
    "task": (None, "By default, classification if the labels are 0/1, -1/1, 1/2, true/false or yes/no."),
    "order": (None, "By default, by time. With no times, a file that is sorted by its label is shuffled."),
    "label": ("COLUMN", "The label's column, by name or by number from 1."),
    "positive": ("VALUE", "The label of the positive class. All others are negative."),
    "time": ("COLUMN", "The column of times."),
    "label_time": ("COLUMN", "The column that says when each label became known."),
    "label_delay": (
        "N",
        "Each label arrives this many events late. By default, at the file's label times; with none, "
        f"at once in a backtest, and {USUAL_DELAY} late in feed and demo.",
    ),
    "time_format": ("FORMAT", "s, ms, us, ns, days, day-first, month-first or a strptime pattern."),
    "weight": ("COLUMN", "The column of sample weights."),
    "position": ("COLUMN", "The place in which an item was shown. Empty for a candidate that was not."),
    "group": (
        "COLUMN",
        "What names each row's list, such as a request's id, to measure ranking within lists.",
    ),
    "propensity": ("COLUMN", "The logged chance that the item would get its place."),
    "incumbent": ("COLUMN", "The column with the logged score of the model in production."),
    "numeric": ("COLUMNS", f"Features to take as numbers. {_COLUMNS}"),
    "categorical": ("COLUMNS", "Features to take as categories."),
    "text": ("COLUMNS", "Features to take as free text, each of whose words is a category."),
    "ignore": ("COLUMNS", "Columns to leave out."),
    "format": (None, "The file's format, if it is not detected. csv stands for any separated table."),
    "separator": ("TEXT", "A table's separator: tab, space, or the characters themselves."),
    "decimal": (None, "The decimal mark."),
    "header": ("LINE", "The line with the column names, or 0 for none."),
}
"""For each field of `DataOptions`: its flag's placeholder, or None to list the choices, and its help."""


def with_data_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `data_options` by one flag for each field of `DataOptions`."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        options: dict[str, Any] = {}
        for name in _FLAGS:
            value = arguments.pop(f"data_{name}")
            if value is not None:
                options[name] = tuple(value) if isinstance(value, list) else value
        command(**arguments, data_options=DataOptions(**options))

    # typer takes a command's flags from its signature.
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command, eval_str=True).parameters.values()
        if parameter.name != "data_options"
    ]
    parameters += [_flag_parameter(field.name, field.type, field.default) for field in fields(DataOptions)]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def refuse_without_file(options: DataOptions) -> None:
    """For a command that was given no file: raises `UsageError` if any flag describes one."""
    for field in fields(options):
        if field.name not in ("task", "label_delay") and getattr(options, field.name) != field.default:
            raise UsageError(f"--{field.name.replace('_', '-')} describes a data file, and none is given")


def _flag_parameter(name: str, kind: Any, default: Any) -> inspect.Parameter:
    metavar, text = _FLAGS[name]
    lowest = 0 if name in ("header", "label_delay") else None
    option = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text, min=lowest)
    if default == ():
        # typer repeats a flag only if it is a list.
        kind = list[str] | None
        default = None
    return inspect.Parameter(
        f"data_{name}", inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
