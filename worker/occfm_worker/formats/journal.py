"""The journal: one JSON record for each step, with all that it takes to repeat the step.

The named tuples in an entry are stored as lists, so the order of their fields is a part of the format.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from occfm_worker.engine.monitors.comparison import Standing
from occfm_worker.engine.records import Watermarks
from occfm_worker.errors import UsageError
from occfm_worker.formats.health import Health
from occfm_worker.formats.letters import LetterStep
from occfm_worker.formats.migrations import entry_from_format_1, entry_from_format_2
from occfm_worker.settings.kafka import InputRole as InputRole

FORMAT_VERSION = 3


class RecordId(NamedTuple):
    """Tells a record from another that has taken its offset since."""

    offset: int
    epoch: int
    """Of the leader that wrote it, or -1 if the broker does not say."""
    checksum: int


class LogIds(NamedTuple):
    """Offsets mean something only in these logs. An id that the broker does not give is empty."""

    cluster: str
    topics: dict[str, str]
    """By role."""

    def replaced(self, now: "LogIds", role: str) -> bool:
        """Whether the role's topic is known to be another one now."""
        former_id = self.topics.get(role)
        present_id = now.topics.get(role)
        return bool(former_id and present_id) and former_id != present_id


UNKNOWN_LOGS = LogIds("", {})


class Span(NamedTuple):
    """What a step took from a partition: the offsets `start` to `end - 1`."""

    start: int
    end: int
    accepted: int
    """How many records its messages gave. One message may give none, or many."""
    dead: list[int]
    """The offsets that became dead letters."""
    last: RecordId | None = None
    """The last message taken, if there was any."""
    retimed: Sequence[tuple[int, int]] = ()
    """For records stamped ahead of their partition: the position among the accepted, and the time to use."""


Spans = dict[InputRole, dict[int, Span]]
"""By the partition's number in its role's `TopicList`."""


class Action(NamedTuple):
    """A change that a step makes before it takes its records. The names and values here are stored.

    `share` takes a model delta for the other shards, and `absorb` merges one of theirs.
    """

    do: Literal[
        "freeze",
        "resume",
        "adopt",
        "absorb",
        "share",
        "accept_gap",
        "promote",
        "checkpoint",
        "replay",
        "reshard",
        "forget",
    ]
    name: str = ""
    """For `adopt`, `absorb` and `reshard`: the copy, in the store, of what is taken in."""
    generation: int = 0
    """For `adopt` of the model, and `promote`: the generation that begins."""
    peer: int = 0
    """For `absorb`: the shard whose delta it is."""
    challenger: str = ""
    """For `promote`, and for `adopt` if it is not the model that is replaced."""
    passed_over: int = 0
    """For `absorb`: how many of the peer's deltas before this one the store no longer had."""
    keys: str = ""
    until_ms: int = 0
    """For `forget`: these two are those of its `Command`."""


@dataclass(frozen=True)
class Entry:
    """One step of one shard: which records it took, and all else that its result depends on."""

    step: int
    build: str
    """Names the code that computed the step. Another build may give other scores."""
    clock_ms: int
    spans: Spans
    watermarks: Watermarks
    commands_offset: int
    """The first command that neither this step nor an earlier one has applied."""
    settings: dict[str, Any] | None = None
    logs: LogIds | None = None
    """Both this and the `JournaledSettings` above are present only when either changes."""
    actions: list[Action] = field(default_factory=list)
    digest: int = 0
    """A checksum of the step's scores, by which a replay is checked."""
    standings: dict[str, Standing] = field(default_factory=dict)
    """Of the challengers after the step, for `occfm model compare`."""
    window_ms: int = 0
    """The join's window after the step, for commands that load no engine."""
    promoted: dict[str, Any] | None = None
    """After a promotion: the settings of the model and the challengers, for `occfm model promote`."""
    letters: LetterStep | None = None
    """Present if the step replays dead letters. It then takes no other records."""
    signature: dict[str, Any] | None = field(default_factory=dict)
    """What the step changes in the signature before its records are decoded, as `Signature.changes_to` lists
    it. None for a step of an earlier format, which read every value by its type."""
    health: Health | None = None
    """Of the shard after the step, for `occfm status`. Formats 1 and 2 have none."""
    written_as: int = field(default=FORMAT_VERSION, compare=False)
    """The format that the entry was read from. Its step is repeated under that format's rules."""

    @property
    def accepts_gap(self) -> bool:
        """Whether the step goes on after lost records, so that its spans need not follow the last ones."""
        return Action("accept_gap") in self.actions

    @property
    def reshards(self) -> bool:
        """Whether the step takes in the shard's whole state, and so needs none of the steps before it."""
        return any(action.do == "reshard" for action in self.actions)

    def encode(self) -> bytes:
        fields = {
            "format": FORMAT_VERSION,
            "step": self.step,
            "build": self.build,
            "clock_ms": self.clock_ms,
            "spans": {
                role: {number: _span_to_json(span) for number, span in partitions.items()}
                for role, partitions in self.spans.items()
            },
            "marks": self.watermarks,
            "commands_offset": self.commands_offset,
            "settings": self.settings,
            "logs": self.logs,
            "actions": [action._asdict() for action in self.actions],
            "digest": self.digest,
            "standings": self.standings,
            "window_ms": self.window_ms,
            "promoted": self.promoted,
            "health": self.health,
        }
        if self.letters is not None:
            fields["letters"] = self.letters
        if self.signature != {}:
            fields["signature"] = self.signature
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes | None) -> "Entry":
        """Read an entry of this or an older format. Raises ValueError for anything that is not an entry."""
        try:
            fields = json.loads(data or b"")
            written_as = fields.pop("format")
            if written_as > FORMAT_VERSION:
                raise UsageError(
                    f"the journal has format version {written_as}, and this release reads up to "
                    f"{FORMAT_VERSION}: upgrade occfm"
                )
            if written_as == 1:
                fields = entry_from_format_1(fields)
            if written_as <= 2:
                fields = entry_from_format_2(fields)
            fields["spans"] = {
                role: {int(number): _span_from_json(*span) for number, span in partitions.items()}
                for role, partitions in fields["spans"].items()
            }
            fields["watermarks"] = Watermarks(*fields.pop("marks"))
            fields["actions"] = [Action(**action) for action in fields["actions"]]
            fields["standings"] = {name: Standing(*each) for name, each in fields["standings"].items()}
            if fields["logs"]:
                fields["logs"] = LogIds(*fields["logs"])
            if fields.get("letters"):
                fields["letters"] = LetterStep(*fields["letters"])
            if fields.get("health"):
                fields["health"] = Health.from_json(fields["health"])
            return cls(**fields, written_as=written_as)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(repr(error)) from error


def _span_to_json(span: Span) -> list[Any]:
    stored = [span.start, span.end, span.accepted, _differences(span.dead, span.start)]
    if not span.last:
        return stored
    if not span.retimed:
        return [*stored, span.last]
    positions = [position for position, _ in span.retimed]
    times_ms = [time_ms for _, time_ms in span.retimed]
    return [*stored, span.last, _differences(positions), _differences(times_ms)]


def _span_from_json(
    start: int,
    end: int,
    accepted: int,
    dead: list[int],
    last: Sequence[int] = (),
    positions: Sequence[int] = (),
    times_ms: Sequence[int] = (),
) -> Span:
    retimed = tuple(zip(_sums(positions), _sums(times_ms), strict=True))
    return Span(start, end, accepted, _sums(dead, start), RecordId(*last) if last else None, retimed)


def _differences(numbers: list[int], origin: int = 0) -> list[int]:
    """Small numbers keep an entry with a whole step of dead letters far below the size of a message."""
    return [later - earlier for earlier, later in itertools.pairwise([origin, *numbers])]


def _sums(differences: Sequence[int], origin: int = 0) -> list[int]:
    return [*itertools.accumulate(differences, initial=origin)][1:]
