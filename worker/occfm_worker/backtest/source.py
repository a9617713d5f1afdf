"""What a backtest needs of the place that its records come from."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from occfm.features.field_reader import Knows
from occfm.features.signature import Signature
from occfm_worker.engine.records import StepInput
from occfm_worker.settings.engine import EngineSettings

if TYPE_CHECKING:
    from occfm_worker.codecs.topic_profile import TopicProfile

_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
"""A URL's user and password, and its query."""

StepNamer = Callable[[int, int], dict[int, str]]
"""For a partition and an event's place in it within the step: that event's feature names, by key."""


class SourceStep(NamedTuple):
    """The records of one step of the engine, and the way to the names of their features."""

    inputs: StepInput
    names: StepNamer


@dataclass
class SourceInfo:
    """What a source says of itself. It keeps this up to date while it is read.

    An export stores these fields by name, so none may be renamed.
    """

    title: str
    facts: dict[str, str] = field(default_factory=dict)
    """Lines about the data, such as its format, for the terminal and the report."""
    real_times: bool = False
    """Whether event times are the data's own, and not made up to keep its order."""
    own_ids: bool = False
    """Whether the source made up the ids, as a file does, so that every label has its event."""
    delay: str | None = None
    """A sentence on how late the labels come, if they have no times of their own."""
    topics: Sequence[str] = ()
    """The topics that the events are read from."""
    needs_fields: bool = False
    """Asks the source for events that can name their features, even if that takes time."""
    progress: float = 0.0
    """The fraction of the records that has been read."""
    dead_letters: int = 0
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Sentences for the summary, on how the records are replayed."""
    several_types: bool = False
    """Whether one of the warnings is that the records seem to be of several event types."""
    label_values: str = ""
    """What the labels were, as a remark, for when they turn out to be all of one class."""
    failures: list[str] = field(default_factory=list)
    """Findings that make the command fail, once it has shown the result."""
    extras: dict[str, object] = field(default_factory=dict)
    """More keys for `--json`."""
    mapping: dict[str, object] | None = None
    """How a record becomes features, for a saved model. None if each of its entries is one."""
    position: str | None = None
    """The path of the place in which an item was shown, if `mapping` does not give one."""
    names_lists: bool = False
    """Whether the user has named the lists, and so is ranking them."""
    copies: Sequence[str] = ()
    """Asks the source for events that carry these fields of `output.copy`."""

    def add_profiles(self, profiles: "Iterable[TopicProfile]") -> None:
        """Takes over what the profiles of the topics have seen of event types and label values."""
        for profile in profiles:
            self.label_values = self.label_values or profile.label_values()
            for warning in map(str, profile.types.warnings()):
                self.several_types = True
                if warning not in self.warnings:
                    self.warnings.append(warning)


class RecordSource(Protocol):
    """Where a backtest's records come from: a data file, a range of the topics or an export."""

    info: SourceInfo
    signature: Signature
    """The fields of the events, which grows as they are read."""

    def read_as(self, signature: Signature, knows: Knows) -> None:
        """Before the first step: read fields as a warm start's model does. See `FieldReader` for `knows`."""

    def steps(self) -> Iterator[SourceStep]:
        """Yields all the records once, cut into steps."""


def flat_settings(settings: EngineSettings) -> dict[str, str]:
    """The settings that decide a result, by dotted key. No address or secret of a cluster is among them."""
    flat: dict[str, str] = {"task": settings.task}
    for table, section in (("model", settings.model), ("labels", settings.labels)):
        for key, value in section.model_dump(exclude_none=True).items():
            if value != ():
                flat[f"{table}.{key}"] = json.dumps(value) if isinstance(value, tuple) else str(value)
    warm_start = settings.model.warm_start
    if warm_start and "://" in warm_start:
        flat["model.warm_start"] = _URL_SECRETS.sub("", warm_start)
    return flat
