"""Helpers for text that people read, in a terminal or a report."""

UNKNOWN = "–"


def printable(text: str) -> str:
    """Escapes control characters, so that an id or a name from a record cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in "1 shard" or "2,000 events"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(number: float | None, spec: str) -> str:
    """A number in this format, or a dash if it is not known."""
    return UNKNOWN if number is None else format(number, spec)
