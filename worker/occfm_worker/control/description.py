"""`occfm model show`: the fields that matter to a model, its size, and its strongest features and pairs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from occfm.analysis.explain import condensed, field_effects, spectrum, strongest_features, strongest_pairs
from occfm.features.rows import concat_rows
from occfm.features.signature import Signature
from occfm.features.tags import field_and_value
from occfm.solvers.learner import Learner
from occfm.solvers.refit import known_keys
from occfm_worker.control.models import StoredModel, describe_manifest
from occfm_worker.engine.monitors.field_names import field_names, hashed_field_name, hashed_name
from occfm_worker.engine.monitors.names import FeatureNames
from occfm_worker.engine.records import Events
from occfm_worker.errors import WorkerError
from occfm_worker.settings.root import Settings

_EIGENVALUES = 8


OnUnreadable = Callable[[WorkerError], None]


def describe_model(
    model: StoredModel, top: int, settings: Settings, on_unreadable: OnUnreadable
) -> dict[str, Any]:
    """Describes a model, with the `top` strongest terms of each kind.

    Values that the model has not kept are looked up in the features topic, if it has learned from that.
    `on_unreadable` is told if this fails, and hashes then stand for them.
    """
    learner = model.learner()
    summary = learner.summary()._asdict()
    factors = condensed(learner, known_keys(learner))
    stored = FeatureNames.restore(model.state.part("names"))
    recent = _recent_events(model, settings, on_unreadable) if top and not stored.names else Events.empty()
    signature = Signature.restore(model.state.values.get("signature"))
    names = _Names(stored, field_names(signature, model.state.values.get("mapping")), recent)
    return {
        **(describe_manifest(model.manifest) if model.manifest else {}),
        "task": learner.options.task,
        "solver": learner.options.solver,
        **{key: value if math.isfinite(value) else None for key, value in summary.items()},
        "eigenvalues": spectrum(factors, _EIGENVALUES).tolist(),
        "signature": signature.described(),
        "strongest": _strongest_terms(learner, stored, recent, names, top),
    }


def _recent_events(model: StoredModel, settings: Settings, on_unreadable: OnUnreadable) -> Events:
    learned_from = model.state.part("origin").values.get("topics", ())
    topics = [topic for topic in settings.inputs["features"].names if topic in learned_from]
    if not topics:
        return Events.empty()
    # Only this needs Kafka and the decoders, which are slow to import.
    from occfm_worker.control.recent_events import recent_events

    try:
        return recent_events(settings, topics)
    except WorkerError as error:
        on_unreadable(error)
        return Events.empty()


class _Names:
    """Names features and fields: as stored, as in a recent event, or else by their hashes."""

    def __init__(self, stored: FeatureNames, fields: dict[int, str], recent: Events) -> None:
        self._stored = stored.names
        self._fields = fields
        self._recent = recent
        # The recent events come first, so that a search prefers them.
        self._rows = concat_rows([recent.features, stored.sample.rows()])

    def of_feature(self, key: int) -> str:
        """The name of a feature that is stored, or is in one of the events."""
        if key in self._stored:
            return self._stored[key]
        place = int(np.argmax(self._rows.keys == np.uint64(key)))
        return self._recent_name(place) or hashed_name(key, int(self._rows.tags[place]), self._fields)

    def of_field(self, tag: int) -> str:
        """The name of a field that is in one of the events."""
        place = int(np.argmax(self._rows.tags == tag))
        key = int(self._rows.keys[place])
        name = self._stored.get(key) or self._recent_name(place)
        return field_and_value(key, name)[0] if name else hashed_field_name(key, tag, self._fields)

    def _recent_name(self, place: int) -> str | None:
        row = int(np.searchsorted(self._rows.bounds, place, "right")) - 1
        if row >= len(self._recent):
            return None
        return self._recent.feature_names(row).get(int(self._rows.keys[place]))


def _strongest_terms(
    learner: Learner, stored: FeatureNames, recent: Events, names: _Names, top: int
) -> dict[str, list[dict[str, Any]]]:
    """Ranks the features that have stored names or, with none, those of the sample and the recent events."""
    sample = stored.sample.rows()
    if stored.names:
        keys = np.array(sorted(stored.names), np.uint64)
        rows_with_pairs = sample.without(~np.isin(sample.keys, keys))
    else:
        keys = np.union1d(sample.keys, recent.features.trimmed().keys)
        # The stored sample is shuffled, so only real events tell which features meet.
        rows_with_pairs = recent.features if len(recent) else sample
    factors = learner.factors(keys)

    features = strongest_features(factors, top)
    # Real events are preferred, since history and interactions depend on which features meet.
    fields = field_effects(learner, recent.features.trimmed() if len(recent) else sample)[:top]
    pairs = strongest_pairs(factors, top, rows_with_pairs)
    return {
        "features": [{"name": names.of_feature(key), "weight": weight} for key, weight in features if weight],
        "fields": [{"name": names.of_field(tag), "effect": effect} for tag, effect in fields],
        "pairs": [
            {"names": sorted([names.of_feature(first), names.of_feature(second)]), "weight": weight}
            for first, second, weight in pairs
        ],
    }
