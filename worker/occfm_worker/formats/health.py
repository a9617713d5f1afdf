"""What a shard says of itself in each journal entry, so that `occfm status` need not reach the workers.

No step depends on it. The named tuples are stored as lists, so the order of their fields is a part of the
format.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self


class Counts(NamedTuple):
    """What a shard has done in some period."""

    events: int = 0
    labels: int = 0
    matched: int = 0
    """Events that met their label."""
    dead_letters: int = 0
    checkpoint_failures: int = 0


class OutcomeSums(NamedTuple):
    """Sums over the examples of some period. Those after `weight` are weighted."""

    examples: int = 0
    weight: float = 0.0
    model_loss: float = 0.0
    linear_loss: float = 0.0
    constant_loss: float = 0.0
    predicted: float = 0.0
    observed: float = 0.0

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        """The sums over the examples of all the parts."""
        return cls(*(sum(column) for column in zip(*parts, strict=True)))


class Health(NamedTuple):
    """A shard's condition after a step."""

    period_s: float
    """How far back `counts`, `recent` and `unlearned` go."""
    counts: Counts
    recent: OutcomeSums
    lifetime: OutcomeSums
    open_events: int
    checkpoint_ms: int | None
    """When the newest checkpoint was written."""
    paused: bool
    frozen: bool
    labels_silent: bool
    alarms: list[str]
    """Why the guard has tripped, if it has."""
    unlearned: list[str]
    """The causes for which many records went unlearned."""

    @classmethod
    def from_json(cls, stored: list[Any]) -> Self:
        period_s, counts, recent, lifetime, *others = stored
        return cls(period_s, Counts(*counts), OutcomeSums(*recent), OutcomeSums(*lifetime), *others)
