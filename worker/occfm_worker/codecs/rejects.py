"""The reasons for which a message cannot be used, and so becomes a dead letter."""

from enum import StrEnum
from typing import NamedTuple

_LONGEST_DETAIL = 600


class Reason(StrEnum):
    """The kinds of fault. Their names are public: they appear in dead letters and as a metric's label."""

    TOMBSTONE = "tombstone"
    TOO_LARGE = "too_large"
    FRAMING = "framing"
    UNKNOWN_SCHEMA = "unknown_schema"
    MAPPING = "mapping"
    TRUNCATED = "truncated"
    TRAILING_BYTES = "trailing_bytes"
    MALFORMED = "malformed"
    TOO_DEEP = "too_deep"
    TOO_MANY_FEATURES = "too_many_features"
    BAD_ID = "bad_id"
    BAD_TIME = "bad_time"
    BAD_FEATURE = "bad_feature"
    BAD_LABEL = "bad_label"
    BAD_WEIGHT = "bad_weight"
    BAD_INCUMBENT = "bad_incumbent"
    BAD_PROPENSITY = "bad_propensity"


class Reject(NamedTuple):
    """A message of a batch that cannot be used."""

    index: int  # type: ignore[assignment]  # Hides tuple.index, which nobody needs here.
    """The message's index in its batch."""
    reason: Reason
    detail: str


class BadRecord(ValueError):
    """A message cannot be used. The detail may name a feature but never its value, so it is safe to log."""

    def __init__(self, reason: Reason, detail: str) -> None:
        self.reason = reason
        # It may quote names from the record, which can be of any length.
        self.detail = detail if len(detail) <= _LONGEST_DETAIL else f"{detail[:_LONGEST_DETAIL]}…"
        super().__init__(self.detail)

    def at(self, index: int) -> Reject:
        """This fault, as that of the message with this index in its batch."""
        return Reject(index, self.reason, self.detail)
