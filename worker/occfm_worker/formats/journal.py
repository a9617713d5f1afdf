"""The journal: one JSON record for each step, with all that it takes to repeat the step."""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from occfm_worker.engine.records import Marks
from occfm_worker.errors import UsageError

FORMAT_VERSION = 1


class Span(NamedTuple):
    """What a step took from a partition."""

    start: int
    end: int
    accepted: int
    dead: list[int]
    """The offsets that became dead letters."""


InputRole = Literal["features", "labels"]
Spans = dict[InputRole, dict[int, Span]]


class Action(NamedTuple):
    """A change that a step makes before it takes its records."""

    do: Literal["freeze", "resume", "adopt", "absorb", "share", "accept_gap"]
    name: str = ""
    """For `adopt` and `absorb`: the copy, in the store, of what is taken in."""
    generation: int = 0
    """For `adopt`: the generation that begins."""
    peer: int = 0
    """For `absorb`: whose share it is."""


@dataclass(frozen=True)
class Entry:
    step: int
    build: str
    clock_ms: int
    spans: Spans
    marks: Marks
    commands_offset: int
    """The first command that neither this step nor an earlier one has applied."""
    settings: dict[str, Any] | None = None
    """Present when they change."""
    actions: list[Action] = field(default_factory=list)
    digest: int = 0
    """Of the step's scores."""

    def encode(self) -> bytes:
        spans = {
            role: {
                number: [*span[:3], _differences([span.start, *span.dead])]
                for number, span in buffers.items()
            }
            for role, buffers in self.spans.items()
        }
        actions = [action._asdict() for action in self.actions]
        body = {"format": FORMAT_VERSION} | vars(self) | {"spans": spans, "actions": actions}
        return json.dumps(body, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes | None) -> "Entry":
        """Raises ValueError for anything that is not an entry."""
        try:
            body = json.loads(data or b"")
            if (written_as := body.pop("format")) > FORMAT_VERSION:
                raise UsageError(
                    f"the journal has format version {written_as}, and this release reads up to "
                    f"{FORMAT_VERSION}: upgrade occfm"
                )
            spans = {
                role: {int(n): _span(*span) for n, span in buffers.items()}
                for role, buffers in body["spans"].items()
            }
            actions = [Action(**action) for action in body["actions"]]
            return cls(**body | {"spans": spans, "actions": actions, "marks": Marks(*body["marks"])})
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(repr(error)) from error


def _differences(offsets: list[int]) -> list[int]:
    """Small numbers keep an entry with a whole step of dead letters far below the size of a message."""
    return [later - earlier for earlier, later in itertools.pairwise(offsets)]


def _span(start: int, end: int, accepted: int, differences: list[int]) -> Span:
    return Span(start, end, accepted, [*itertools.accumulate(differences, initial=start)][1:])
