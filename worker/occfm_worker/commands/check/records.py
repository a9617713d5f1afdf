"""What the worker would make of the newest records of an input topic."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from confluent_kafka import Message

from occfm_worker.avro.decoder import Decoded, Decoder
from occfm_worker.commands.check.findings import Finding, counted
from occfm_worker.engine.records import Events
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis

_RECORDS_SHOWN = 3
_FEATURES_SHOWN = 40


def decode_now(decoder: Decoder[Any], messages: Sequence[Message], settings: Settings) -> Decoded[Any]:
    return decoder.decode(messages, time.time_ns() // 1_000_000 + millis(settings.merge.max_future))


def check_records(
    role: str, decoder: Decoder[Any], messages: Sequence[Message], settings: Settings
) -> Iterator[Finding]:
    if not messages:
        yield Finding("warning", "the topic is empty", "produce a few records, as `occfm feed` does")
        return
    decoded = decode_now(decoder, messages, settings)
    if len(decoded.accepted):
        shown = [messages[place] for place in decoded.accepted[-_RECORDS_SHOWN:]]
        details = [line for message in shown for line in _described(decoder, message)]
        text = f"{len(decoded.accepted):,} of the newest {counted(len(messages), 'record')} can be used"
        yield Finding("ok", text, details=details)
    mapping_advice = f"check input.{role} against the producer's schema (docs/your-topics.md)"
    if decoded.rejects:
        examples = {
            reject.reason: f"as at {_place(messages[reject.index])}: {reject.detail}"
            for reject in decoded.rejects
        }
        yield Finding(
            "FAILED" if len(decoded.rejects) > settings.breaker.max_share * len(messages) else "warning",
            f"{len(decoded.rejects):,} of {len(messages):,} would be dead letters",
            f"mend their producer, or {mapping_advice}",
            [
                f"{count:,} × {reason}, {examples[reason]}"
                for reason, count in Counter(reject.reason for reject in decoded.rejects).most_common()
            ],
        )
    for misfit in decoder.misfits():
        yield Finding("FAILED", misfit, mapping_advice)
    if decoder.by_fastavro:
        text = "some records are beyond the compiled decoder, and will be read many times more slowly"
        yield Finding("warning", text, "map simpler fields, if speed matters (docs/your-topics.md)")
    if len(decoded.accepted):
        yield from _oddities(decoded.records, settings, mapping_advice)


def check_next_records(
    role: str, decoder: Decoder[Any], batches: Iterable[Sequence[Message]], settings: Settings
) -> Iterator[Finding]:
    """The newest records may be sound while those that the worker reads first would trip its breaker."""
    bad: Counter[int | None] = Counter()
    for messages in batches:
        for reject in decode_now(decoder, messages, settings).rejects:
            message = messages[reject.index]
            bad[message.partition()] += 1
            if bad[message.partition()] > settings.breaker.max_share * settings.breaker.window:
                yield Finding(
                    "FAILED",
                    "most of the records that come next are bad, so the worker would pause, as at "
                    f"{_place(message)}: {reject.detail}",
                    f"mend input.{role}, choose a later `start`, or set breaker.enabled = false",
                )
                return


def _oddities(records: Any, settings: Settings, advice: str) -> Iterator[Finding]:
    """Mappings that decode without an error, and still cannot be what was meant."""
    is_events = isinstance(records, Events)
    if is_events and not np.diff(records.features.bounds).any():
        yield Finding("FAILED", "no event has a feature", advice)
    if is_events and 2 * len(set(records.ids.tolist())) < len(records) and settings.labels.mode != "inline":
        text = "most ids repeat, and only an id's first event is learned"
        yield Finding("warning", text, "set input.features.id to a field that is unique to each event")
    if settings.labels.mode != ("inline" if is_events else "explicit"):
        return
    outcomes = records.label if is_events else records.value
    if np.isnan(outcomes).all():
        yield Finding("FAILED", "no event carries a label, so nothing would be learned", advice)
    elif len(outcomes) >= 100 and settings.task == "classification" and (outcomes == 1).all():
        text = "every label is positive, so the model would learn to say yes"
        yield Finding("warning", text, 'if only positives are sent, set labels.mode = "implicit"')


def _described(decoder: Decoder[Any], message: Message) -> Iterator[str]:
    record = decoder.describe(message)
    when = datetime.fromtimestamp(record.time_ms / 1000, UTC).isoformat(timespec="milliseconds")
    label = "" if np.isnan(record.label) else f", label {record.label:g}"
    weight = "" if record.weight == 1 else f", weight {record.weight:g}"
    yield f"{_place(message)}: id {record.id!r}, time {when}{label}{weight}"
    for _, name, value in record.features[:_FEATURES_SHOWN]:
        yield f"    {name}: {value:g}"
    if len(record.features) > _FEATURES_SHOWN:
        yield f"    and {len(record.features) - _FEATURES_SHOWN:,} more"


def _place(message: Message) -> str:
    return f"partition {message.partition()}, offset {message.offset()}"
