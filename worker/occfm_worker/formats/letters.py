"""What is stored about dead letters beside their published schema: their headers, and which were replayed."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from occfm.kernels.arrays import Bools, Ints
from occfm_worker.settings.kafka import InputRole

Roles = tuple[InputRole, ...]
"""What a message could not be read as. A topic can have both roles."""

APPLICATION_HEADER, ROLES_HEADER = "occfm.application", "occfm.roles"
"""Format 1 has neither."""
LETTERS_PARTITION = -1
"""The number under which the records of replayed letters go into a step."""


def letter_headers(application: str, roles: Roles) -> list[tuple[str, bytes]]:
    return [(APPLICATION_HEADER, application.encode()), (ROLES_HEADER, ",".join(roles).encode())]


class LetterStep(NamedTuple):
    """What a step of a replay took from the dead-letter topic, and what came of it."""

    log: str
    """The topic's id, or its name if the broker gives none."""
    offsets: Sequence[tuple[int, Sequence[int]]] = ()
    """For each partition, the letters taken."""
    kept: Sequence[tuple[int, int]] = ()
    """For each partition, the oldest letter that the topic still has."""
    name: str = ""
    """Of the letters' copy in the store."""
    is_last: bool = False
    failure: str = ""
    counts: Mapping[str, int] = {}
    """For whoever asked: letters `taken` and `left`, `events`, `labels`, `open`, and the join's outcomes."""


class ReplayedLetters:
    """The letters that a replay has taken, and that none may take again. The rest can be tried again."""

    def __init__(self) -> None:
        self._offsets: dict[str, Ints] = {}
        """Rising, by `<log>/<partition>`."""

    def has(self, log: str, partitions: Ints, offsets: Ints) -> Bools:
        found = np.zeros(len(offsets), bool)
        for partition in np.unique(partitions).tolist():
            known = self._offsets.get(f"{log}/{partition}", offsets[:0])
            is_known = np.searchsorted(known, offsets, "right") > np.searchsorted(known, offsets)
            found |= is_known & (partitions == partition)
        return found

    def add(self, step: LetterStep) -> None:
        for partition, offsets in step.offsets:
            self._add(f"{step.log}/{partition}", np.array(offsets, np.int64))
        for partition, oldest in step.kept:
            if (known := self._offsets.get(key := f"{step.log}/{partition}")) is not None:
                self._offsets[key] = known[np.searchsorted(known, oldest) :]

    def update(self, other: "ReplayedLetters") -> None:
        for key, offsets in other._offsets.items():
            self._add(key, offsets)

    def _add(self, key: str, offsets: Ints) -> None:
        merged = np.sort(np.concatenate([self._offsets.get(key, offsets[:0]), offsets]), kind="stable")
        self._offsets[key] = merged[np.diff(merged, prepend=-1) > 0]

    def values(self) -> dict[str, Any]:
        """Letters come in runs, so their differences compress to almost nothing."""
        return {
            key: base64.b64encode(zlib.compress(np.diff(offsets, prepend=0).astype("<i8").tobytes())).decode()
            for key, offsets in sorted(self._offsets.items())
        }

    @classmethod
    def of(cls, values: Mapping[str, str]) -> Self:
        replayed = cls()
        for key, text in values.items():
            replayed._offsets[key] = np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8"))
        return replayed
