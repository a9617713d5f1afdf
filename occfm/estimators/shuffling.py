"""The order in which `fit` presents a data set to an online solver.

It comes from hashes of the examples themselves. So a file sorted by label does no harm, the order of rows
does not change the model, and a weight of 3 gives the very model that three copies give.
"""

from collections.abc import Iterator

import numpy as np

from occfm.features.keys import mix
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.scoring.snapshots import ensemble_of
from occfm.solvers.learner import Learner, Operations

_LEAST_OPERATIONS = 10_000
"""Weights are split into copies until there are about this many operations, or twice as many as rows."""


def learn_shuffled(learner: Learner, rows: Rows, labels: Floats, weights: Floats, epochs: int) -> None:
    """Make `epochs` passes with a new learner. Its history would only remember each row's label."""
    ensemble = ensemble_of(learner)
    if ensemble:
        ensemble.is_shuffled = True
    for operations in shuffled_epochs(rows, labels, weights, epochs):
        learner.run(rows, operations)
    if ensemble:
        ensemble.is_shuffled = False


def shuffled_epochs(rows: Rows, labels: Floats, weights: Floats, epochs: int) -> Iterator[Operations]:
    """The operations of each pass over the rows."""
    hashes = labels.view(np.uint64).copy()
    _hash_rows(rows, rows.values.view(np.uint32), hashes)
    unit = max(1.0, float(weights.sum()) / max(rows.size, _LEAST_OPERATIONS))
    copies = np.where(weights > 0, np.maximum(np.round(weights / unit), 1), 0).astype(np.int64)
    by_hash = np.lexsort((weights, hashes))
    chosen = np.repeat(by_hash, copies[by_hash])
    hashes = hashes[chosen]
    # Number the copies of each example, so that they spread over the epoch.
    hashes += (np.arange(len(chosen)) - np.searchsorted(hashes, hashes)).astype(np.uint64)
    for _ in range(epochs):
        _mix_all(hashes)
        order: Ints = chosen[np.argsort(hashes, kind="stable")]
        yield Operations(order, labels[order], weights[order] / copies[order], np.zeros(len(order), bool))


@kernel
def _hash_rows(rows: Rows, value_bits: np.ndarray, hashes: Keys) -> None:
    """Fold each row into its label's bits. A sum, so that the order of features does not matter."""
    for row in range(len(hashes)):
        total = mix(hashes[row])
        for at in range(rows.bounds[row], rows.bounds[row + 1]):
            if rows.values[at] != 0:
                total += mix(mix(rows.keys[at]) + np.uint64(value_bits[at]))
        hashes[row] = total


@kernel
def _mix_all(hashes: Keys) -> None:
    for at in range(len(hashes)):
        hashes[at] = mix(hashes[at])
