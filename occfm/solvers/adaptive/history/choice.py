"""Which fields have a history: the categorical ones with the most values, and pairs of the first four."""

import itertools
from typing import TypeVar

import numpy as np

from occfm.features.keys import CATEGORY
from occfm.features.tags import UNKNOWN
from occfm.kernels.arrays import Bools, Ints, Record
from occfm.solvers.adaptive.field_priors import FADED, OF_WEIGHTS
from occfm.solvers.adaptive.history.fit import PRIOR
from occfm.solvers.adaptive.history.signals import IDS, KEY_OF_SIGNAL, NOT_TRACKED, SIGNALS

Tracked = TypeVar("Tracked")

FEWEST_EXAMPLES = 16
"""Nothing is tracked before this many examples, since the first errors say nothing of an id."""

_PAIRED = 4
_LEAST_PRESENCE = 0.05
_MOST_VALUES_AN_EVENT = 1.5
"""A field with more, such as a bag of words, names no one thing."""
_INCUMBENT_ADVANTAGE = 1.5
"""A field that loses its place loses its weights, so another must clearly be better."""


def choose_tracked(history: Record, fit: Record, fields: Record, snapshot_clock: int) -> None:
    """Bring the tracked fields and pairs up to date. One that stays keeps its key, and all that it knows."""
    old_tags = history["tags"].tolist()
    old_pairs = [_tags_of(pair, old_tags) for pair in history["pairs"].tolist()]
    tracked = _best_fields(fields, old_tags, IDS, among=None)
    paired = _best_fields(fields, [tag for pair in old_pairs for tag in pair], _PAIRED, among=tracked)

    no_pair: frozenset[int] = frozenset()
    tags = _in_their_places(tracked, old_tags, NOT_TRACKED)
    pairs = _in_their_places(
        [frozenset(two) for two in itertools.combinations(paired, 2)], old_pairs, no_pair
    )
    history["tags"] = tags
    history["pairs"] = [sorted(map(tags.index, pair)) or [NOT_TRACKED] * 2 for pair in pairs]
    if not history["is_tracking"]:
        fit["tracking_since"] = snapshot_clock
    history["is_tracking"] = bool(tracked)

    has_changed = [new != old for new, old in zip([*tags, *pairs], [*old_tags, *old_pairs], strict=True)]
    _restart_signals(history, fit, np.flatnonzero(np.array(has_changed)[KEY_OF_SIGNAL]), snapshot_clock)


def _tags_of(pair: list[int], tags: list[int]) -> frozenset[int]:
    return frozenset(tags[place] for place in pair if place != NOT_TRACKED)


def _best_fields(fields: Record, incumbents: list[int], count: int, among: list[int] | None) -> list[int]:
    """The tags of up to `count` fields, the best first. A field whose prior has faded counts for less."""
    tags = fields["ids"] & UNKNOWN
    presence = fields["sightings"] / fields["examples"]
    is_eligible = (fields["ids"] >> 32 == CATEGORY) & (fields["values"] > 1)
    is_eligible &= (presence >= _LEAST_PRESENCE) & (presence <= _MOST_VALUES_AN_EVENT)
    if among is not None:
        is_eligible &= _is_among(tags, among)
    merit = np.log(fields["values"] + 1.0) + np.log(_INCUMBENT_ADVANTAGE) * _is_among(tags, incumbents)
    merit *= np.minimum(fields["scales"][:, OF_WEIGHTS] / FADED, 1.0)
    ranked = np.argsort(-merit, kind="stable")
    best: list[int] = tags[ranked[is_eligible[ranked]]][:count].tolist()
    return best


def _is_among(tags: Ints, few: list[int]) -> Bools:
    matches: Bools = np.asarray(np.equal.outer(tags, few).any(axis=1))
    return matches


def _in_their_places(wanted: list[Tracked], old: list[Tracked], nothing: Tracked) -> list[Tracked]:
    """`old`, with the wanted newcomers in the places of those that are no longer wanted."""
    newcomers = iter([each for each in wanted if each not in old])
    return [each if each in wanted else next(newcomers, nothing) for each in old]


def _restart_signals(history: Record, fit: Record, signals: Ints, snapshot_clock: int) -> None:
    for name in ("weights", "means", "variances", "counts"):
        history[name].reshape(-1)[signals] = 0.0
    covariance = fit["covariance"].reshape(SIGNALS, SIGNALS)
    covariance[signals] = covariance[:, signals] = 0.0
    covariance[signals, signals] = PRIOR
    fit["since"][signals] = snapshot_clock
