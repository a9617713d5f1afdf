"""Whether the newest labels find their events, and the join has room for a whole window."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Message

from occfm.kernels.arrays import Floats, Ints
from occfm_worker.checks.findings import Finding
from occfm_worker.checks.outcomes import OutcomeCheck
from occfm_worker.checks.records import decode_now
from occfm_worker.codecs.decoder import Decoder
from occfm_worker.engine.join.rules.paths import USUAL_GAPS_IN_A_SILENCE
from occfm_worker.engine.join.rules.state import NEAR_THE_CAP
from occfm_worker.engine.records import Events, Labels
from occfm_worker.intake.label_history import LabelHistory
from occfm_worker.kafka.sampler import TopicSampler
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis, rough_duration
from occfm_worker.settings.topic_list import shard_of
from occfm_worker.wording import counted

EVENTS_SEARCHED = 500_000
_HOUR_MS = 3_600_000
_FEWEST_DELAYS = 20
_LATE_FRACTION = 0.02
"""A window that follows the delays leaves out up to this many of the labels by design."""


class _Record(NamedTuple):
    """A sampled event or label, with the shard that would read it."""

    id: bytes
    time_ms: int
    shard: int
    outcome: float


class _EventSearch(NamedTuple):
    """What a search of the features topic for some labels' events found."""

    by_id: dict[bytes, _Record]
    """The first event of each id that was looked for."""
    oldest: _Record
    searched: int
    """How many events were read."""
    cut_short: bool
    """Whether the topic has older events than those."""


def check_history(history: LabelHistory, labels: LabelSettings) -> Iterator[Finding]:
    """Says what a new application would make of the labels that the topics have."""
    if labels.follows_delays:
        window = rough_duration(history.window_ms)
        yield Finding("ok", f"labels.window follows the labels' delays, and those so far call for {window}")
    if history.has_corrections:
        yield Finding(
            "ok",
            f"{history.corrections / history.positives:.0%} of the newest positive labels follow a 0 for the "
            "same event, so they are learned as corrections",
            details=["an event stays open until its window closes, and a positive replaces its 0"],
        )


def check_join_capacity(
    events: TopicSampler, events_per_record: float, window_ms: int, settings: Settings
) -> Iterator[Finding]:
    """Whether the busiest shard could hold all the events of the last window within `labels.max_pending`."""
    labels = settings.labels
    by_shard: Counter[int] = Counter()
    window_start_ms = time.time_ns() // 1_000_000 - window_ms
    for partition, count in events.counts_since(window_start_ms).items():
        by_shard[shard_of(partition, settings.shards)] += count
    busiest = round(max(by_shard.values()) * events_per_record)
    text = f"the last labels.window brought {counted(busiest, 'event')} for the busiest shard to hold"
    if busiest <= NEAR_THE_CAP * labels.max_pending:
        yield Finding("ok", text)
    else:
        yield Finding(
            "warning",
            f"{text}, so it would learn from only a sample",
            f"raise labels.max_pending above {math.ceil(busiest / NEAR_THE_CAP)}, or shorten the window",
        )


def check_matching(
    events: TopicSampler,
    events_per_record: float,
    event_decoder: Decoder[Events],
    label_messages: Sequence[Message],
    label_decoder: Decoder[Labels],
    window_ms: int,
    settings: Settings,
) -> Iterator[Finding]:
    """Looks for the events of the newest labels, and judges how many match, how late, and on which shard."""
    labels = _records_of(label_decoder, label_messages, settings)
    if not labels:
        yield Finding("skipped", "there is no usable label to look for")
        return
    label_columns = decode_now(label_decoder, label_messages, settings).records
    outcomes = OutcomeCheck(event_decoder, label_columns, settings)
    newest_label_ms = max(message.timestamp()[1] for message in label_messages)
    wanted = {label.id for label in labels}
    by_id: dict[bytes, _Record] = {}
    oldest: _Record | None = None
    searched = 0
    for batch in events.batches(math.ceil(EVENTS_SEARCHED / max(events_per_record, 1)), newest_label_ms):
        outcomes.add(batch)
        for event in _records_of(event_decoder, batch, settings):
            searched += 1
            if event.id in wanted:
                by_id.setdefault(event.id, event)
            if oldest is None or event.time_ms < oldest.time_ms:
                oldest = event
    if oldest is None:
        yield Finding("skipped", "there is no usable event to look among")
        return

    pairs = [(by_id[label.id], label) for label in labels if label.id in by_id]
    delays_ms = np.array([label.time_ms - event.time_ms for event, label in pairs], np.int64)
    yield _match_rate(labels, _EventSearch(by_id, oldest, searched, events.cut_short), delays_ms, window_ms)
    late = int(np.sum(np.abs(delays_ms) > window_ms))
    tolerated = _LATE_FRACTION * len(pairs) if settings.labels.follows_delays else 0
    if late > tolerated:
        yield Finding(
            "warning" if late < len(pairs) else "FAILED",
            f"{counted(late, 'label')} found their event, but further from it than labels.window",
            f"raise labels.window to {rough_duration(np.abs(delays_ms).max())} or more, or check both times",
        )
    if apart := sum(event.shard != label.shard for event, label in pairs):
        yield Finding(
            "FAILED",
            f"{counted(apart, 'label')} would miss their event's shard: the topics are keyed differently",
            "produce both topics with the same key and partitioner, or set shards = 1",
        )
    yield from outcomes.findings()
    positive_delays_ms = [label.time_ms - event.time_ms for event, label in pairs if label.outcome > 0]
    in_time_ms = [delay for delay in positive_delays_ms if delay <= window_ms]
    yield from _check_waiting(in_time_ms, window_ms, settings.labels)


def _match_rate(labels: Sequence[_Record], search: _EventSearch, delays_ms: Ints, window_ms: int) -> Finding:
    """`delays_ms` has an entry for each label whose event was found."""
    found = len(delays_ms)
    matched = int(np.sum(np.abs(delays_ms) <= window_ms))
    text = f"{matched / len(labels):.1%} of the newest {counted(len(labels), 'label')} match an event"
    details = []
    if found:
        median, high = map(rough_duration, np.quantile(delays_ms, [0.5, 0.99]))
        details.append(f"half came within {median} of their event, and 99% within {high}")

    # On a busy topic the search ends before the window does, so a missing event proves nothing.
    times_ms = [label.time_ms for label in labels]
    is_unsure = search.cut_short and search.oldest.time_ms > min(times_ms) - window_ms
    if is_unsure and found < len(labels):
        text = f"at least {text}"
        reach = rough_duration(max(times_ms) - search.oldest.time_ms)
        details.append(
            f"the search stopped after {search.searched:,} events, {reach} before the newest label"
        )

    if 2 * found >= len(labels):
        return Finding("ok" if 2 * matched >= len(labels) else "warning", text, details=details)
    unmatched = next(label for label in labels if label.id not in search.by_id)
    details.append(
        f"an unmatched label has the id {unmatched.id.decode()!r}, and an event {search.oldest.id.decode()!r}"
    )
    advice = "check that input.features.id and input.labels.id give the same id"
    return Finding("warning" if found or is_unsure else "FAILED", text, advice, details)


def _check_waiting(delays_ms: Sequence[int], window_ms: int, labels: LabelSettings) -> Iterator[Finding]:
    """Advises early learning if the window is long beside these delays of positive labels."""
    if labels.mode != "implicit" or labels.learns_early or window_ms < _HOUR_MS:
        return
    text = (
        f"the model learns only when a window closes, so it is always {rough_duration(window_ms)} old, "
        "and knows nothing for that long after its start"
    )
    advice = 'set labels.learn = "early" (docs/guides/slow-conversions.md)'
    if len(delays_ms) < _FEWEST_DELAYS:
        if window_ms >= 24 * _HOUR_MS:
            yield Finding("warning", text, advice)
        return
    median_ms = float(np.median(delays_ms))
    if median_ms < window_ms / 4:
        yield Finding(
            "warning", f"{text}. Half of the positives came within {rough_duration(median_ms)}", advice
        )


def check_silence(
    messages: Sequence[Message], decoder: Decoder[Labels], settings: Settings
) -> Iterator[Finding]:
    """Whether the newest labels have a gap that the join would take for an outage.

    In implicit mode, such a gap leaves a whole window of events unlearned.
    """
    gaps_ms = _sorted_gaps(messages, decoder, settings)
    if len(gaps_ms) < 2:
        return
    longest_ms = gaps_ms[-1]
    others_ms = gaps_ms[:-1]
    # Weighted by length, this is the gap in which a random moment lies.
    usual_ms = np.square(others_ms).sum() / max(others_ms.sum(), 1.0)
    limit_ms = max(millis(settings.labels.idle), USUAL_GAPS_IN_A_SILENCE * usual_ms)
    if longest_ms <= limit_ms:
        yield Finding(
            "ok", f"at the rate of these labels, a gap of over {rough_duration(limit_ms)} is a silence"
        )
    else:
        yield Finding(
            "warning",
            f"the newest labels have a gap of {rough_duration(longest_ms)}. If events flowed meanwhile, "
            "those of a whole labels.window would go unlearned",
            "if such gaps are normal, raise labels.idle above them",
        )


def _sorted_gaps(messages: Sequence[Message], decoder: Decoder[Labels], settings: Settings) -> Floats:
    """The milliseconds between each label and the next of the same shard, in rising order."""
    labels = _records_of(decoder, messages, settings)
    # Only the stretch that the sample covers in every partition shows the true gaps.
    first_by_partition = {message.partition(): message for message in reversed(messages)}
    firsts = _records_of(decoder, list(first_by_partition.values()), settings)
    since_ms = max((label.time_ms for label in firsts), default=0)
    gaps_ms = []
    for shard in range(settings.shards):
        times_ms = [label.time_ms for label in labels if label.shard == shard and label.time_ms >= since_ms]
        gaps_ms.append(np.diff(sorted(times_ms)))
    return np.sort(np.concatenate(gaps_ms)).astype(float)


def _records_of(decoder: Decoder[Any], messages: Sequence[Message], settings: Settings) -> list[_Record]:
    decoded = decode_now(decoder, messages, settings)
    shards = [(messages[place].partition() or 0) % settings.shards for place in decoded.accepted.tolist()]
    records = decoded.records
    outcomes = records.value if isinstance(records, Labels) else records.label
    return list(map(_Record, records.ids.tolist(), records.time_ms.tolist(), shards, outcomes.tolist()))
