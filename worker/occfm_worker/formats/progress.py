"""How far a shard has got in its topics: what a checkpoint holds beside the engine and the merging."""

import re
from typing import Any, NamedTuple, Self

from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Checkpoint, Manifest
from occfm_worker.formats.journal import UNKNOWN_LOGS, Action, Entry, InputRole, LogIds, RecordId
from occfm_worker.formats.journaled_settings import JournaledSettings, misfit, require_same_shards
from occfm_worker.formats.letters import ReplayedLetters
from occfm_worker.formats.migrations import complete_progress

_NOTE = re.compile(
    r"step=(?P<step>\d+) shards=(?P<shards>\d+)"
    r"(?: topic=(?P<topic>\S*))?(?: last=(?P<last>\d+,-?\d+,\d+))?(?: labels=(?P<labels>\d+))?"
)


class Position(NamedTuple):
    """Where a shard stands in one input partition."""

    offset: int
    """The next to read."""
    last: RecordId | None = None
    """The record before it, if a step has taken one."""


class Progress:
    """What a shard's journal entries add up to, as of the step `version`."""

    def __init__(self, settings: JournaledSettings) -> None:
        self.settings = settings
        self.in_force = settings
        """The same, as promotions have left them."""
        self.logs = UNKNOWN_LOGS
        self.version = 0
        self.journal_offset = -1
        """Of the entry of step `version`."""
        self.clock_ms = 0
        self.commands_offset = 0
        self.positions: dict[InputRole, dict[int, Position]] = {role: {} for role in settings.topics}
        self.closed_ms = 0
        """About how far in event time windows have closed, for commands that load no engine."""
        self.window_ms = 0
        """The join's window, for the same commands. Zero until a step has recorded it."""
        self.replayed = ReplayedLetters()
        self.replaying = 0
        """The step that began a replay of dead letters, until that ends."""

    def would_have(self, settings: JournaledSettings) -> JournaledSettings:
        """What would be in force, with these in the settings file."""
        return settings.under_promotions(self.settings, self.in_force)

    def require_successor(self, settings: JournaledSettings) -> None:
        """Refuse settings under which the shard cannot go on from here."""
        require_same_shards(self.settings.shards, settings.shards)
        self.settings.require_successor(settings)
        wanted = self.would_have(settings)
        change = misfit(self.in_force.model.options(self.in_force.task), wanted.model.options(wanted.task))
        if change:
            raise UsageError(
                f"model.{change.name} was {change.before} and is now {change.now}, and the model cannot "
                "go on so: set it back, try the new value as a challenger, and promote that"
            )

    def advance(self, entry: Entry) -> None:
        """Take the next entry of the journal into account."""
        if entry.settings is not None:
            settings = JournaledSettings.stored(entry.settings, f"step {entry.step} of the journal")
            self.in_force = self.would_have(settings)
            self.settings = settings
        for action in entry.actions:
            if action.do == "promote" and action.challenger in self.in_force.challengers:
                self.in_force = self.in_force.promoted(action.challenger)
        self.logs = entry.logs or self.logs
        self.version = entry.step
        self.clock_ms = entry.clock_ms
        self.commands_offset = entry.commands_offset
        self.closed_ms = max(self.closed_ms, min(entry.watermarks.labels_until_ms, entry.clock_ms))
        self.window_ms = entry.window_ms or self.window_ms
        if Action("replay") in entry.actions:
            self.replaying = entry.step
        if entry.letters:
            self.replayed.add(entry.letters)
            if entry.letters.is_last:
                self.replaying = 0
        for role, spans in entry.spans.items():
            before = {} if entry.accepts_gap else self.positions[role]
            self.positions[role] = {
                number: Position(span.end, span.last or before.get(number, Position(0)).last)
                for number, span in spans.items()
            }

    def values(self) -> dict[str, Any]:
        """The form that a checkpoint stores, as JSON."""
        return {
            "settings": self.settings.model_dump(mode="json"),
            "in_force": self.in_force.learners(),
            "logs": list(self.logs),
            "clock_ms": self.clock_ms,
            "commands_offset": self.commands_offset,
            "closed_ms": self.closed_ms,
            "window_ms": self.window_ms,
            "replayed": self.replayed.values(),
            "replaying": self.replaying,
            "positions": {
                role: [
                    [number, offset, *(last or ())] for number, (offset, last) in sorted(positions.items())
                ]
                for role, positions in self.positions.items()
            },
        }

    @staticmethod
    def of(checkpoint: Checkpoint | Manifest) -> "Progress":
        """The progress that a checkpoint holds. Its manifest is enough."""
        values = complete_progress(checkpoint.values)
        source = f"checkpoint {checkpoint.version}"
        progress = Progress(JournaledSettings.stored(values["settings"], source))
        progress.in_force = JournaledSettings.stored(values["settings"] | values["in_force"], source)
        progress.logs = logs_of(checkpoint)
        progress.version = checkpoint.version
        progress.journal_offset = checkpoint.journal_offset
        progress.clock_ms = values["clock_ms"]
        progress.commands_offset = values["commands_offset"]
        progress.closed_ms = values["closed_ms"]
        progress.window_ms = values.get("window_ms", 0)
        progress.replayed = ReplayedLetters.of(values["replayed"])
        progress.replaying = values["replaying"]
        progress.positions = {
            role: {n: Position(offset, RecordId(*last) if last else None) for n, offset, *last in rows}
            for role, rows in values["positions"].items()
        }
        return progress


def logs_of(checkpoint: Checkpoint | Manifest) -> LogIds:
    """The ids of the cluster and the topics that a checkpoint's offsets belong to."""
    return LogIds(*complete_progress(checkpoint.values)["logs"])


class OffsetNote(NamedTuple):
    """The metadata of a committed input offset, which outlives a lost journal."""

    step: int
    shards: int
    topic_id: str = ""
    last: RecordId | None = None
    labels: int | None = None
    """A group has one offset for a partition. If that holds labels beside its events, this is theirs."""

    def encode(self) -> str:
        last = " last={},{},{}".format(*self.last) if self.last else ""
        labels = "" if self.labels is None else f" labels={self.labels}"
        return f"step={self.step} shards={self.shards} topic={self.topic_id}{last}{labels}"

    @classmethod
    def decode(cls, text: str) -> Self | None:
        """The note in an offset's metadata, or None for an offset that no worker committed."""
        match = _NOTE.match(text)
        if not match:
            return None
        return cls(
            step=int(match["step"]),
            shards=int(match["shards"]),
            topic_id=match["topic"] or "",
            last=RecordId(*map(int, match["last"].split(","))) if match["last"] else None,
            labels=int(match["labels"]) if match["labels"] else None,
        )
