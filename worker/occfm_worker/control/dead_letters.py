"""`occfm dead-letters`: counts the dead letters, and asks the shards to replay them.

The shards do the replay itself, in `shard/admin/`.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from occfm_worker.codecs.decoder import in_parts
from occfm_worker.control.steering import listed_shards, parse_wait
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command
from occfm_worker.formats.journal import Entry
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.letters import ReplayedLetters
from occfm_worker.kafka.admin import Admin
from occfm_worker.kafka.command_sender import require_topics, send_command
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis
from occfm_worker.shard.admin.letters import Letter, LetterReader, read_letters
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.reading import stored_reading
from occfm_worker.shard.recovery.history import committed_progress

_MOST_EXAMPLES = 3
_LETTERS_AT_ONCE = 500
_TOTALS = ("letters", "replayed", "readable", "learnable", "unreadable")
_REPLAYED = "replayed"
_READABLE = "readable"


class _TriedLetter(NamedTuple):
    letter: Letter
    now: str
    """`_REPLAYED`, `_READABLE`, or the fault that the letter has under today's settings."""
    newest_ms: int = 0
    """For a readable letter, the time of its newest event or label."""


@dataclass
class _ReasonCounts:
    """The letters that were rejected for one reason. The fields are keys of `--json`."""

    reason: str
    letters: int = 0
    replayed: int = 0
    readable: int = 0
    learnable: int = 0
    """Those of the readable whose label window is still open."""
    unreadable: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)

    def add(self, tried: _TriedLetter, is_in_window: bool) -> None:
        self.letters += 1
        if tried.now == _REPLAYED:
            self.replayed += 1
        elif tried.now == _READABLE:
            self.readable += 1
            self.learnable += is_in_window
        else:
            self.unreadable += 1
        self._keep_as_example(tried)

    def _keep_as_example(self, tried: _TriedLetter) -> None:
        """One example of each fault is kept, and those that still need mending come first."""
        fields = tried.letter.fields
        if any((kept["detail"], kept["now"]) == (fields["detail"], tried.now) for kept in self.examples):
            return
        example = {name: fields[name] for name in ("topic", "partition", "offset", "detail")}
        self.examples.append(example | {"now": tried.now})
        self.examples.sort(key=lambda kept: kept["now"] in (_READABLE, _REPLAYED))
        del self.examples[_MOST_EXAMPLES:]


def list_letters(settings: Settings) -> dict[str, Any]:
    """Reads the whole dead-letter topic, tries each letter under these settings, and counts by reason."""
    names = settings.topic_names
    require_topics(settings.kafka, names, settings.shards)
    if not Admin(settings.kafka).partitions(names.dead_letters):
        raise UsageError(f"there is no topic {names.dead_letters}: see `topics` in the settings")
    return count_letters(functools.partial(ShardContext, settings))


def count_letters(context_of: Callable[[int], ShardContext]) -> dict[str, Any]:
    """Does the work of `list_letters`, on the cluster that `context_of(shard)` reaches."""
    with context_of(0) as context, closing(context.cluster.reader()) as consumer:
        context.give_up_in_outages()
        settings = context.settings
        replayed, open_from_ms = _committed_state(context_of, settings.shards)
        by_reason: dict[str, _ReasonCounts] = {}
        others = 0
        for tried in _try_letters(context, LetterReader(context, consumer), replayed):
            if tried is None:
                others += 1
                continue
            reason = tried.letter.fields["reason"]
            shard = tried.letter.fields["partition"] % settings.shards
            is_in_window = settings.labels.mode == "inline" or tried.newest_ms >= open_from_ms[shard]
            by_reason.setdefault(reason, _ReasonCounts(reason)).add(tried, is_in_window)
    reasons = [asdict(counts) for counts in sorted(by_reason.values(), key=lambda counts: -counts.letters)]
    totals = {name: sum(counts[name] for counts in reasons) for name in _TOTALS}
    return {"topic": context.names.dead_letters, **totals, "others": others, "reasons": reasons}


def _committed_state(
    context_of: Callable[[int], ShardContext], shards: int
) -> tuple[ReplayedLetters, list[int]]:
    """The letters that any shard has replayed, and for each shard the oldest time whose window is open."""
    replayed = ReplayedLetters()
    open_from_ms = []
    for shard in range(shards):
        with context_of(shard) as context:
            context.give_up_in_outages()
            progress = committed_progress(context)
        replayed.update(progress.replayed)
        labels = context.settings.labels
        widened_ms = progress.window_ms if labels.follows_delays else 0
        open_from_ms.append(progress.closed_ms - max(millis(labels.least_window), widened_ms))
    return replayed, open_from_ms


def _try_letters(
    context: ShardContext, reader: LetterReader, replayed: ReplayedLetters
) -> Iterator[_TriedLetter | None]:
    """Yields one item for each message of the topic: None if it is no letter of this application."""
    journaled = JournaledSettings.of(context.settings)
    as_stored = context.from_store(lambda: stored_reading(context.settings, follows_schemas=False))
    decoder_of = functools.cache(
        lambda role, topic: context.decoder(journaled, role, topic, as_stored, live=True)
    )
    while not reader.has_ended:
        context.retrier.heartbeat()
        fetched = reader.fetch(_LETTERS_AT_ONCE)
        if not fetched.messages:
            context.retrier.sleep(0.005)
            continue
        is_replayed = replayed.has(reader.log, fetched.partitions, fetched.offsets)
        done = list(reader.letters(fetched.only(is_replayed)))
        waiting = reader.untruncated(list(reader.letters(fetched.only(~is_replayed))))
        for letter in done:
            yield _TriedLetter(letter, _REPLAYED)
        for part, reading in in_parts(waiting, lambda part: read_letters(part, decoder_of)):
            newest_times_ms = reading.newest_ms.tolist()
            for letter, fault, newest_ms in zip(part, reading.faults, newest_times_ms, strict=True):
                yield _TriedLetter(letter, fault or _READABLE, newest_ms)
        for _ in range(len(fetched.messages) - len(done) - len(waiting)):
            yield None


@dataclass(frozen=True)
class ReplayOutcome:
    """What the shards had made of the dead letters when the wait for them ended."""

    offset: int
    """The command's, in the commands topic."""
    counts: dict[str, int]
    """By the keys of `--json`."""
    has_waited: bool
    is_finished: bool
    """Whether every shard got through its letters."""
    failure: str | None


def replay_letters(settings: Settings, wait: str) -> ReplayOutcome:
    """Tells the shards to replay, and adds up what their journal entries say for the duration `wait`."""
    wait_s = parse_wait(wait)
    counts: Counter[str] = Counter()

    def count_until_last(entry: Entry) -> bool:
        if not entry.letters:
            return False
        counts.update(entry.letters.counts)
        return entry.letters.is_last

    offset, last_entries = send_command(
        Command("replay"),
        settings.kafka,
        settings.application,
        settings.topic_names,
        settings.shards,
        wait_s,
        count_until_last,
    )
    failures = [
        entry.letters.failure for entry in last_entries.values() if entry.letters and entry.letters.failure
    ]
    unfinished = set(range(settings.shards)) - last_entries.keys()
    if unfinished and wait_s:
        failures.append(
            f"shard {listed_shards(unfinished)} has not finished within {wait}. The command stays on "
            "the topic, and the replay goes on whenever a worker runs the shard"
        )
    return ReplayOutcome(
        offset,
        _public_counts(counts),
        has_waited=wait_s > 0,
        is_finished=not unfinished,
        failure=failures[0] if failures else None,
    )


def _public_counts(journaled: Counter[str]) -> dict[str, int]:
    return {
        "replayed": journaled["taken"],
        "events": journaled["events"],
        "labels": journaled["labels"],
        "learned": journaled["examples"],
        "waiting": max(0, journaled["open"]),
        "late": journaled["late_event"] + journaled["late_label"],
        "without_event": journaled["early_label"],
        "duplicates": journaled["duplicate_event"] + journaled["duplicate_label"],
        "shed": journaled["shed_event"] + journaled["shed_label"],
        "left": journaled["left"],
    }
