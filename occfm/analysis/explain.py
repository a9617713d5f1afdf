"""Why a model gives a score, and what it has learned. All of it is over features as the model scales them."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from occfm.analysis.operators import largest_eigenpairs
from occfm.features.design import design_matrix
from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import BIN_BITS, FIRST_GIVEN, HISTORY_KEY, bin_key
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats, Ints, Keys
from occfm.solvers.factors import interactions, select
from occfm.solvers.learner import Factors, Learner

Feature = TypeVar("Feature")

HISTORY_NAME = "(history)"
"""What explanations call the feature that the default solver makes of an event's history."""

_MOST_FIELDS = 200
"""Each field costs one scoring of the sample."""
_MOST_CANDIDATES = 1500
_MOST_SAMPLED_PAIRS = 4_000_000
_PAIRS_AT_ONCE = 50_000
_ROWS_AT_ONCE = 20_000


class Explanation(NamedTuple, Generic[Feature]):
    """`bias` and all the contributions add up to `score`. Each list has its largest contribution first."""

    score: float
    bias: float
    features: list[tuple[Feature, float]]
    """w_i x_i + ½ Z_ii x_i² for each feature of the example. Zero for one that the model has not seen."""
    pairs: list[tuple[Feature, Feature, float]]
    """Z_ij x_i x_j for each pair where that is not zero."""


class Explainable(Protocol):
    """The part of a `Learner` that `explain` needs."""

    def predict(self, rows: Rows, /) -> Floats: ...
    def scale(self, rows: Rows, /) -> Rows: ...
    def factors(self, among: Keys, /) -> Factors: ...


def explain(learner: Explainable, row: Rows) -> Explanation[int]:
    """Split the score of one example among its features, by key."""
    if row.size != 1:
        raise ValueError(f"one example can be explained at a time, not {row.size}")
    scaled = learner.scale(row)
    span = slice(*scaled.bounds)
    x = scaled.values[span].astype(np.float64)
    factors = learner.factors(scaled.keys[span])
    # A bin's part goes to its number, so that every name is one that the user gave.
    keys, columns = np.unique(_with_numbers_for_bins(scaled.keys[span]), return_inverse=True)
    x_by_key = np.zeros((len(x), len(keys)))
    x_by_key[np.arange(len(x)), columns] = x
    terms = x_by_key.T @ interactions(factors) @ x_by_key
    first, second = np.nonzero(np.triu(terms, 1))
    amounts = factors.w @ x_by_key + terms.diagonal() / 2
    score = float(learner.predict(row)[0])
    bias = float(factors.w0)
    if score == 0.0:  # An estimate below zero may have been raised to it, which is no feature's doing.
        bias = score - float(amounts.sum() + terms[first, second].sum())
    return Explanation(
        score=score,
        bias=bias,
        features=_largest_features(keys, amounts, len(keys)),
        pairs=_largest_pairs(keys, first, second, terms[first, second], len(first)),
    )


def named(explanation: Explanation[int], names: Mapping[int, str]) -> Explanation[str]:
    """The explanation with the names of the example's features in place of their keys."""
    names = {int(HISTORY_KEY): HISTORY_NAME, **names}
    return Explanation(
        explanation.score,
        explanation.bias,
        [(names[key], amount) for key, amount in explanation.features],
        [(names[first], names[second], amount) for first, second, amount in explanation.pairs],
    )


def field_effects(learner: Learner, sample: Rows) -> list[tuple[int, float]]:
    """The tags of the sample's commonest fields, each with how much it matters, the largest first.

    That is the standard deviation of the change in the sample's scores when the field is left out. The mean
    of that change would say nothing, since the bias could have had it.
    """
    scores = learner.predict(sample)
    tags, counts = np.unique(sample.tags, return_counts=True)
    effects = []
    for tag in tags[np.argsort(-counts, kind="stable")[:_MOST_FIELDS]].tolist():
        without_field = sample.without(sample.tags == tag)
        effects.append((tag, float(np.std(scores - learner.predict(without_field)))))
    return sorted((each for each in effects if each[1]), key=lambda each: -each[1])


def _with_numbers_for_bins(keys: Keys) -> Keys:
    """An example's keys, with each bin's replaced by that of its number."""
    numbers = {
        np.uint64(bin_key(key, 0)) >> BIN_BITS: key
        for key in keys[(keys >= FIRST_GIVEN) & (keys < FIRST_CATEGORY)]
    }
    is_bin = (keys < FIRST_GIVEN) & (keys != HISTORY_KEY)
    replaced = keys.copy()
    replaced[is_bin] = [numbers[key >> BIN_BITS] for key in keys[is_bin]]
    return replaced


def strongest_features(factors: Factors, count: int, among: Keys | None = None) -> list[tuple[int, float]]:
    """The `count` keys with the largest |w_i + ½Z_ii|, each with that amount.

    It is what a feature adds to the score on its own, at the scaled value 1. Bins are left out.
    """
    keys = factors.keys if among is None else np.intersect1d(among, factors.keys)
    factors = select(factors, keys[keys >= FIRST_GIVEN])
    squares = np.einsum("ij,ij,j->i", factors.u, factors.u, factors.signs) + factors.diagonal
    return _largest_features(factors.keys, factors.w + squares / 2, count)


def strongest_pairs(factors: Factors, count: int, rows: Rows | None = None) -> list[tuple[int, int, float]]:
    """The `count` pairs of keys with the largest |Z_ij|, each with its Z_ij.

    Z also has entries for pairs that never meet, such as two users. Given a sample of `rows`, only pairs
    that occur in it are ranked. Without one, and within a row of thousands of features, only those among
    the features with the longest factors are, since |Z_ij| is at most the product of two lengths.
    """
    if rows is None:
        lengths = _squared_lengths(factors)
        lengths[factors.keys < FIRST_GIVEN] = -1
        factors = select(factors, factors.keys[np.argsort(-lengths)[:_MOST_CANDIDATES]])
        first, second = np.triu_indices(len(factors.keys), 1)
    else:
        keys, first, second = _pairs_that_meet(rows, factors)
        factors = select(factors, keys)
    signed = factors.u * factors.signs
    entries = np.empty(len(first))
    for start in range(0, len(first), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        entries[part] = np.einsum("ij,ij->i", signed[first[part]], factors.u[second[part]])
    return _largest_pairs(factors.keys, first, second, entries, min(count, int(np.count_nonzero(entries))))


def condensed(learner: Learner, keys: Keys) -> Factors:
    """A small model with nearly the spectrum of a large one, made a few rows at a time.

    The rows with the largest `diagonal` stay. The others lose theirs, and are rotated into a few.
    """
    kept = learner.factors(keys[:_ROWS_AT_ONCE])
    rest = np.zeros((0, 1 + len(kept.signs)))
    for start in range(_ROWS_AT_ONCE, len(keys), _ROWS_AT_ONCE):
        more = learner.factors(keys[start : start + _ROWS_AT_ONCE])
        w = np.concatenate([kept.w, more.w])
        u = np.concatenate([kept.u, more.u])
        diagonal = np.concatenate([kept.diagonal, more.diagonal])
        heavy, light = np.split(np.argsort(-np.abs(diagonal)), [_ROWS_AT_ONCE])
        light_rows = np.column_stack([w[light], u[light]])
        rest = np.asarray(np.linalg.qr(np.vstack([rest, light_rows]), "r"))
        kept = kept._replace(w=w[heavy], u=u[heavy], diagonal=diagonal[heavy])
    w = np.append(kept.w, rest[:, 0])
    u = np.vstack([kept.u, rest[:, 1:]])
    diagonal = np.append(kept.diagonal, np.zeros(len(rest)))
    return Factors(np.arange(len(w), dtype=np.uint64), kept.w0, w, u, kept.signs, diagonal)


def spectrum(factors: Factors, count: int = 32) -> Floats:
    """At most `count` of the eigenvalues of C that are not zero, largest in size first."""

    def times(vectors: Floats) -> Floats:
        head, rest = vectors[:1], vectors[1:]  # The constant's part, and the features'.
        product = factors.u @ (factors.signs[:, None] * (factors.u.T @ rest))
        product += factors.diagonal[:, None] * rest + factors.w[:, None] * head
        return np.vstack([2.0 * factors.w0 * head + factors.w @ rest, product])

    values, _ = largest_eigenpairs(times, len(factors.w) + 1, count, tolerance=1e-6)
    return values[: np.count_nonzero(np.abs(values) > 1e-9 * abs(values[0]))]


def _squared_lengths(factors: Factors) -> Floats:
    lengths: Floats = np.einsum("ij,ij->i", factors.u, factors.u)
    return lengths


def _pairs_that_meet(rows: Rows, factors: Factors) -> tuple[Keys, Ints, Ints]:
    """The keys in the first rows, and the two indices into them of each pair that has a row in common."""
    pairs = np.square(np.diff(rows.bounds).clip(max=_MOST_CANDIDATES)).cumsum()
    keys, matrix = design_matrix(rows.slice(0, int(np.searchsorted(pairs, _MOST_SAMPLED_PAIRS))))
    for row in np.flatnonzero(np.diff(matrix.indptr) > _MOST_CANDIDATES):
        entries = np.arange(matrix.indptr[row], matrix.indptr[row + 1])
        lengths = _squared_lengths(select(factors, keys[matrix.indices[entries]]))
        lengths[matrix.data[entries] == 0] = -1
        matrix.data[entries[np.argsort(-lengths)[_MOST_CANDIDATES:]]] = 0
    matrix.eliminate_zeros()
    first, second = (abs(matrix).T @ abs(matrix)).nonzero()
    return keys, first[first < second], second[first < second]


def _largest_features(keys: Keys, amounts: Floats, count: int) -> list[tuple[int, float]]:
    order = np.argsort(-np.abs(amounts), kind="stable")[:count]
    return [(int(keys[at]), float(amounts[at])) for at in order]


def _largest_pairs(
    keys: Keys, first: Ints, second: Ints, amounts: Floats, count: int
) -> list[tuple[int, int, float]]:
    order = np.argsort(-np.abs(amounts), kind="stable")[:count]
    return [(int(keys[first[at]]), int(keys[second[at]]), float(amounts[at])) for at in order]
