"""What is wrong with a file, and where."""

_LONGEST_QUOTE = 60


class BadDataError(Exception):
    """The reader adds the file's name, and calls `line` a row in the formats that have no lines."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = None if line is None else int(line)


class NoRowsError(BadDataError):
    """No fault in one file of several, since a job writes a part even for a task that got no rows."""


def quoted(text: str) -> str:
    """A user's text, made short and safe for a one-line message."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def listed(names: list[str], most: int = 12) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
