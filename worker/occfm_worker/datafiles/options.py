"""What a user can say about a data file. Whatever is left at its default is detected."""

from dataclasses import dataclass
from typing import Literal

from occfm_worker.errors import UsageError

Format = Literal["csv", "libsvm", "libffm", "vw", "jsonl", "avro", "parquet"]
USUAL_DELAY = 100
"""How many events late `occfm feed` and `occfm demo` send each label, if nothing says when."""


@dataclass(frozen=True)
class DataOptions:
    """The flags that describe a data file, each under its own name.

    A column is given by its name, in any letter case, or by its number from 1.
    """

    task: Literal["regression", "classification"] | None = None
    order: Literal["file", "time"] | None = None
    label: str | None = None
    positive: str | None = None
    time: str | None = None
    label_time: str | None = None
    label_delay: int | None = None
    """How many events late each label is, whatever times the file has."""
    time_format: str | None = None
    weight: str | None = None
    incumbent: str | None = None
    position: str | None = None
    group: str | None = None
    propensity: str | None = None
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    format: Format | None = None
    separator: str | None = None
    decimal: Literal["point", "comma"] | None = None
    header: int | None = None
    """The line that holds the column names, or 0 for none."""

    def __post_init__(self) -> None:
        if self.label_time is not None and self.label_delay is not None:
            raise UsageError("--label-delay and --label-time both say when labels come; give one of them")
