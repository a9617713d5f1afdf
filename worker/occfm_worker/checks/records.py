"""What the worker would make of the newest records of an input topic."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from confluent_kafka import Message

from occfm_worker.checks.findings import Finding
from occfm_worker.codecs.decoder import Decoded, Decoder, TooMuchOutput, in_parts
from occfm_worker.codecs.rejects import Reason, Reject
from occfm_worker.codecs.topic_profile import TopicProfile, values_seen
from occfm_worker.engine.records import Events
from occfm_worker.kafka.sampler import TopicSampler
from occfm_worker.settings.event_types import describe_fractions
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis
from occfm_worker.wording import counted

_RECORDS_SHOWN = 3
_FEATURES_SHOWN = 40
RECORDS_SAMPLED = 1000
_MOST_SAMPLED = 100_000
_OF_OTHER_TYPES = {Reason.MAPPING, Reason.BAD_ID, Reason.BAD_LABEL}
"""The reasons for which a sound record of another event type would be rejected."""


def decode_now(
    decoder: Decoder[Any] | TopicProfile, messages: Sequence[Message], settings: Settings
) -> Decoded[Any]:
    """Decodes messages as a worker would at this moment, which rejects times too far in the future."""
    latest_ms = _latest_ms(settings)
    parts = in_parts(messages, lambda part: decoder.decode(part, latest_ms))
    return Decoded.concat([decoded for _, decoded in parts])


def newest_records(sampler: TopicSampler, decoder: Decoder[Any], settings: Settings) -> list[Message]:
    """A topic's newest messages: fewer where each holds very many features, more where most are skipped."""
    count = RECORDS_SAMPLED
    while True:
        messages = sampler.newest(count)
        try:
            kept = len(messages) - len(decoder.decode(messages, _latest_ms(settings)).skipped)
            break
        except TooMuchOutput:
            if count == 1:  # That is one of each partition.
                return messages
            count = max(1, count // 8)
    if sampler.cut_short and 2 * kept < len(messages):
        return sampler.newest(min(count * len(messages) // max(kept, 1), _MOST_SAMPLED))
    return messages


def check_records(
    role: str, decoder: Decoder[Any], messages: Sequence[Message], settings: Settings
) -> Iterator[Finding]:
    """Shows a few of these messages decoded, and finds what is wrong with them or with their mapping."""
    if not messages:
        yield Finding("warning", "the topic is empty", "produce a few records, as `occfm feed` does")
        return
    profile = TopicProfile(decoder, role, settings)
    decoded = decode_now(profile, messages, settings)
    kept = len(messages) - len(decoded.skipped)
    mapping_advice = f"check input.{role} against the producer's schema (docs/guides/your-topics.md)"
    if len(decoded.accepted):
        yield _usable(role, decoder, messages, decoded, settings)
    elif not kept:
        yield _nothing_kept(role, decoder, messages, settings)
    if decoded.rejects:
        advice = f"mend their producer, or {mapping_advice}"
        if any(reject.reason in _OF_OTHER_TYPES for reject in decoded.rejects):
            advice += f". If they are of another event type, set input.{role}.where"
        would_pause = len(decoded.rejects) > settings.breaker.max_share * kept
        text = f"{len(decoded.rejects):,} of {kept:,} would be dead letters"
        yield Finding(
            "FAILED" if would_pause else "warning", text, advice, _reasons(decoded.rejects, messages)
        )
    for misfit in decoder.misfits():
        yield Finding("FAILED", misfit, mapping_advice)
    if decoder.slow_records:
        text = "some records are beyond the compiled decoder, and will be read many times more slowly"
        yield Finding("warning", text, "map simpler fields, if speed matters (docs/guides/your-topics.md)")
    if len(decoded.accepted) and isinstance(decoded.records, Events):
        yield from _check_events(decoded.records, settings, mapping_advice)
    for warning in profile.warnings():
        yield Finding("warning", *warning)


def check_next_records(
    role: str, decoder: Decoder[Any], batches: Iterable[Sequence[Message]], settings: Settings
) -> Iterator[Finding]:
    """Whether the records that the worker reads next would trip its breaker, even if the newest are sound."""
    most_bad = settings.breaker.max_share * settings.breaker.window
    bad: Counter[int | None] = Counter()
    for messages in batches:
        for reject in decode_now(decoder, messages, settings).rejects:
            message = messages[reject.index]
            bad[message.partition()] += 1
            if bad[message.partition()] > most_bad:
                yield Finding(
                    "FAILED",
                    "most of the records that come next are bad, so the worker would pause, as at "
                    f"{_place(message)}: {reject.detail}",
                    f"mend input.{role}, choose a later `start`, or set breaker.enabled = false",
                )
                return


def _latest_ms(settings: Settings) -> int:
    return time.time_ns() // 1_000_000 + millis(settings.merge.max_future)


def _usable(
    role: str, decoder: Decoder[Any], messages: Sequence[Message], decoded: Decoded[Any], settings: Settings
) -> Finding:
    """Counts the messages that give records, and describes the last few records."""
    accepted = decoded.accepted
    text = f"{len(np.unique(accepted)):,} of the newest {counted(len(messages), 'record')} can be used"
    if getattr(settings.input, role).explode:
        text += f", and give {counted(len(accepted), 'event' if role == 'features' else 'label')}"
    if len(decoded.skipped):
        text += f"; {len(decoded.skipped):,} skipped"
    details: list[str] = []
    for row in range(len(accepted))[-_RECORDS_SHOWN:]:
        first_row_of_message = int(accepted.searchsorted(accepted[row]))
        details += _described(decoder, messages[accepted[row]], row - first_row_of_message)
    return Finding("ok", text, details=details)


def _reasons(rejects: Sequence[Reject], messages: Sequence[Message]) -> list[str]:
    """A line for each reason, the most common first, with its newest example."""
    newest = {reject.reason: reject for reject in rejects}
    return [
        f"{count:,} × {reason}, as at {_place(messages[newest[reason].index])}: {newest[reason].detail}"
        for reason, count in Counter(reject.reason for reject in rejects).most_common()
    ]


def _nothing_kept(
    role: str, decoder: Decoder[Any], messages: Sequence[Message], settings: Settings
) -> Finding:
    section = getattr(settings.input, role)
    seen = {path: values_seen(decoder, messages[-RECORDS_SAMPLED:], path, section) for path in section.where}
    return Finding(
        "FAILED",
        f"all of the newest {counted(len(messages), 'record')} would be skipped",
        f"check input.{role}.{'where' if section.where else 'explode'}",
        [f"{path} is {describe_fractions(values)}" for path, values in seen.items() if values],
    )


def _check_events(events: Events, settings: Settings, mapping_advice: str) -> Iterator[Finding]:
    """Finds mappings that decode without an error, and still cannot be what was meant."""
    if not np.diff(events.features.bounds).any():
        yield Finding("FAILED", "no event has a feature", mapping_advice)
    if not events.is_shown.any():
        yield Finding(
            "FAILED", "no event has a position, so none counts as shown or would be learned", mapping_advice
        )
    if events.group is not None and not np.diff(events.group.bounds).any():
        yield Finding("warning", "no event has a group, so none is in a list", mapping_advice)
    if events.propensity is not None and np.isnan(events.propensity).all():
        yield Finding("warning", "no event has a propensity", mapping_advice)
    if settings.labels.mode == "inline":
        if np.isnan(events.label).all():
            yield Finding("FAILED", "no event carries a label, so nothing would be learned", mapping_advice)
    elif 2 * len(set(events.ids.tolist())) < len(events):
        yield Finding(
            "warning",
            "most ids repeat, and only an id's first event is learned",
            "set input.features.id to a field, or a list of fields, that is unique to each event",
        )


def _described(decoder: Decoder[Any], message: Message, item: int) -> Iterator[str]:
    record = decoder.describe(message, item=item)
    when = datetime.fromtimestamp(record.time_ms / 1000, UTC).isoformat(timespec="milliseconds")
    label = "" if np.isnan(record.label) else f", label {record.label:g}"
    weight = "" if record.weight == 1 else f", weight {record.weight:g}"
    yield f"{_place(message)}: id {record.id!r}, time {when}{label}{weight}"
    if record.copied:
        yield f"    copied: {record.copied}"
    for _, name, value in record.features[:_FEATURES_SHOWN]:
        yield f"    {name}: {value:g}"
    if len(record.features) > _FEATURES_SHOWN:
        yield f"    and {len(record.features) - _FEATURES_SHOWN:,} more"


def _place(message: Message) -> str:
    return f"partition {message.partition()}, offset {message.offset()}"
