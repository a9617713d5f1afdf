"""Features that all but give the label, as one does that was recorded after the outcome."""

from collections.abc import Callable

import numpy as np

from occfm.features.keys import CATEGORY
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats, Ints

_SHARE_OF_CLASSES, _SHARE_OF_NUMBERS = 0.8, 0.97
"""Of the labels' variance, which one feature must explain. For even classes, 0.8 is 1 wrong label in 20."""
_FEWEST_EXAMPLES = 50
_FEWEST_REPEATS = 4
"""A rarer category is taken as absent. It could explain little, and finding its name is slow."""


def leaking_features(rows: Rows, labels: Floats, names: Callable[[int], dict[int, str]]) -> list[str]:
    """The names of numbers, single categories and whole fields. `names(row)` names that row's keys."""
    if len(labels) < _FEWEST_EXAMPLES or labels.min() == labels.max():
        return []
    enough = _SHARE_OF_CLASSES if len(np.unique(labels)) == 2 else _SHARE_OF_NUMBERS
    span = slice(rows.bounds[0], rows.bounds[-1])
    owners = np.repeat(np.arange(rows.size), np.diff(rows.bounds))
    keys, places, counts = np.unique(rows.keys[span], return_inverse=True, return_counts=True)
    firsts = _firsts(places)
    is_category = keys >> np.uint64(62) == CATEGORY
    known: dict[int, str] = {}

    def name(place: int) -> str:
        if int(keys[place]) not in known:
            known.update(names(int(owners[firsts[place]])))
        return known[int(keys[place])]

    fields: dict[str, int] = {}
    field_of = np.full(len(keys), -1)
    for place in np.flatnonzero(is_category & (counts >= _FEWEST_REPEATS)).tolist():
        field_of[place] = fields.setdefault(name(place).partition("=")[0], len(fields))
    kept = field_of[places] >= 0
    shares = _explained(field_of[places][kept], places[kept], owners[kept], labels)
    leaks = [field for field, number in fields.items() if shares[number] >= enough]
    singles = np.flatnonzero(_explained(places, rows.values[span], owners, labels) >= enough).tolist()
    return leaks + [found for found in map(name, singles) if found.partition("=")[0] not in leaks]


def leak_warning(leaks: list[str]) -> str:
    named = ", ".join(map(repr, leaks[:5])) + (f" and {len(leaks) - 5} more" if len(leaks) > 5 else "")
    return f"Possible leak: {'each of ' * (len(leaks) > 1)}{named} alone all but gives the label"


def _explained(features: Ints, values: np.ndarray, owners: Ints, labels: Floats) -> Floats:
    """For each feature, the share of variance that it explains, from one entry for each row that has it.

    Among the rows that have it, each label is predicted by its neighbour's in the order of the values. That
    suits numbers and categories alike, and cannot overfit. The other rows are predicted by their mean.
    """
    centred, size = labels - labels.mean(), int(features.max(initial=-1)) + 1
    # Ties are shuffled, or labels that merely come in runs would seem explained.
    once = _firsts(features * len(labels) + np.random.default_rng(0).permutation(len(labels))[owners])
    order = once[np.lexsort((values[once], features[once]))]
    features, sorted_labels = features[order], centred[owners[order]]
    steps = np.diff(sorted_labels) ** 2 * (features[1:] == features[:-1])
    total, absent = np.sum(centred**2), len(labels) - np.bincount(features, minlength=size)
    sums, squares = (np.bincount(features, sorted_labels**power, size) for power in (1, 2))
    residual = np.bincount(features[1:], steps, size) / 2 + total - squares - sums**2 / np.maximum(absent, 1)
    shares: Floats = 1 - residual / total
    # With so few rows, chance alone could pick out the odd labels.
    return np.where(len(labels) - absent >= 2 * _FEWEST_REPEATS, shares, 0.0)


def _firsts(numbers: Ints) -> Ints:
    """The first place of each different number, by rising number. `np.unique` would take a slower sort."""
    bits = len(numbers).bit_length()
    ordered = np.sort(numbers << bits | np.arange(len(numbers)))
    firsts: Ints = ordered[np.diff(ordered >> bits, prepend=-1) != 0] & (1 << bits) - 1
    return firsts
