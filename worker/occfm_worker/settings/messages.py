"""The settings that all messages share: framings, paths and size limits, and how the outputs are written."""

import warnings
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from occfm_worker.settings.section import Section

OutputFraming = Literal["raw", "confluent", "single-object", "json"]
Framing = Literal[OutputFraming, "protobuf"]
UNFRAMED = ("raw", "json", "protobuf")
"""With these, nothing in a message names its schema."""


def _checked_path(path: str) -> str:
    if "" in path.split("."):
        raise ValueError("a path is field names joined by dots, as in user.country")
    return path


def as_list(raw: object) -> object:
    return [raw] if isinstance(raw, str | Path | int) else raw


FieldPath = Annotated[str, AfterValidator(_checked_path)]


# The setting hides a method that pydantic has deprecated.
warnings.filterwarnings("ignore", 'Field name "copy" in "OutputSettings"')


class OutputSettings(Section):
    """`[output]`: how the worker's own messages are written."""

    framing: OutputFraming = "raw"
    """How predictions, dead letters and announcements are written: in Avro, framed as `raw`, `confluent` or
    `single-object`, or as `json`."""
    copy: Annotated[tuple[FieldPath, ...], BeforeValidator(as_list)] = ()  # type: ignore[assignment]
    """Fields of the event to copy to its prediction. They appear, as text, in the prediction's map `copied`.
    """


class LimitSettings(Section):
    """`[limits]`: bounds on the size of one record. A record that is past one becomes a dead letter."""

    max_message_bytes: int = Field(4_194_304, ge=1)
    """The largest value of an input message. A message past this or one of the next four limits becomes a
    dead letter."""
    max_features: int = Field(10_000, ge=1, le=1_000_000)
    """The most features in one event."""
    max_items: int = Field(1000, ge=1, le=100_000)
    """The most items in an array that is exploded."""
    max_id_bytes: int = Field(1024, ge=1)
    """The longest id."""
    max_depth: int = Field(64, ge=4, le=128)
    """How deeply records, arrays and maps may be nested."""
    max_dead_letter_bytes: int = Field(500_000, ge=4096)
    """A dead letter that would be larger is truncated. Keep it under the topic's `max.message.bytes`."""
