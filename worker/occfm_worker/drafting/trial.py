"""Decodes the sample with the drafted settings, and looks for fields that leak the label."""

from collections import Counter
from typing import Any

import numpy as np
from confluent_kafka import Message

from occfm.analysis.leaks import leaking_features
from occfm.features.timestamps import LATEST_MS
from occfm_worker.codecs.decoder import Decoded, in_parts
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.errors import UsageError
from occfm_worker.settings.kafka import InputRole
from occfm_worker.settings.root import Settings


def leaking_fields(settings: Settings, events: list[Message], labels: list[Message]) -> set[str]:
    """The names of the fields that alone all but give the label. Raises `UsageError` if most records fail."""
    found = _decoded(settings, "features", events)
    outcomes = found.label
    if settings.labels.mode != "inline":
        given = _decoded(settings, "labels", labels)
        by_id = dict(zip(given.ids.tolist(), given.value.tolist(), strict=True))
        unlabelled = 0.0 if settings.labels.mode == "implicit" else np.nan
        outcomes = np.array([by_id.get(event_id, unlabelled) for event_id in found.ids.tolist()])
    rows = np.flatnonzero(~np.isnan(outcomes))
    names = leaking_features(
        found.features.take(rows), outcomes[rows], lambda row: found.feature_names(rows[row])
    )
    return {name.partition("=")[0] for name in names}


def _decoded(settings: Settings, role: InputRole, messages: list[Message]) -> Any:
    topic = settings.inputs[role].names[0]
    decoder = new_decoder(settings, role, topic)
    # One part is enough to judge by, if the messages are too large to decode at once.
    decoded: Decoded[Any]
    _, decoded = next(in_parts(messages, lambda part: decoder.decode(part, LATEST_MS)))
    if len(decoded.rejects) >= len(set(decoded.accepted.tolist())):
        causes = Counter(reject.detail for reject in decoded.rejects).most_common(1)
        cause = causes[0][0] if causes else f"input.{role}.where keeps none"
        raise UsageError(f"most records of {topic} would be of no use: {cause}")
    return decoded.records
