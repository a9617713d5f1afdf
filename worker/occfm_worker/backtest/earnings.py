"""What a backtest says that each candidate would have earned as the ranker, in JSON and in words."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

RANDOM = "random"
"""The ranker that shuffles the candidates."""


class Earnings(NamedTuple):
    """One ranker's sum of labels for a list, such as its clicks for a request."""

    estimate: float
    interval: tuple[float, float]
    effective_sample_size: float
    support: float
    """The share of its choices that the log's ranker had a real chance to make."""
    cannot_tell: str | None
    """Why the estimate should not be relied on, if it should not."""


class OffPolicyResult(NamedTuple):
    """The estimates from one log."""

    lists: int
    left_out: int
    """Lists that lack something that an estimate needs."""
    commonest_lack: str
    """It completes a sentence about those lists."""
    logged: float | None = None
    """What the log's own ranker earned."""
    earnings: Mapping[str, Earnings] = MappingProxyType({})
    cannot_tell: str | None = None
    """Why there is no estimate at all, if there is none."""

    def to_json(self) -> dict[str, Any]:
        """The value of the key `off_policy`."""
        return {
            "lists": self.lists,
            "left_out": self.left_out,
            "logged": self.logged,
            "cannot_tell": self.cannot_tell,
            "candidates": {name: earnings._asdict() for name, earnings in self.earnings.items()},
        }

    def sentences(self) -> Iterator[str]:
        """What the estimates rest on, and where the logs cannot tell."""
        if self.cannot_tell:
            yield f"The logs cannot tell what another ranker would have earned: {self.cannot_tell}."
            return
        yield f"Earnings are doubly robust estimates from the propensities of {self.lists:,} lists."
        if self.left_out:
            yield f"They leave out {self.left_out:,} lists, chiefly those that {self.commonest_lack}."
        for name, earnings in self.earnings.items():
            if earnings.cannot_tell:
                yield f"The logs cannot tell what {name} would have earned: {earnings.cannot_tell}."
