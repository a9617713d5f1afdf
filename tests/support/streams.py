"""Small streams of records for the engine."""

import numpy as np

from occfm.features.keys import category_key
from occfm.features.rows import rows_of
from occfm_worker.engine.records import Events, Labels, blobs_of

EPOCH_MS = 1_750_000_000_000


def events_of(*records):
    """From (id, milliseconds) or (id, milliseconds, inline label). The features follow from the id."""
    ids = [str(record[0]) for record in records]
    features = [
        [
            (category_key(f"f{field}", str(sum(name.encode()) % (3 + field))), 1.0)
            for field in range(1 + len(name) % 3)
        ]
        for name in ids
    ]
    return Events(
        blobs_of(name.encode() for name in ids),
        np.array([EPOCH_MS + record[1] for record in records], np.int64),
        rows_of(features),
        np.ones(len(ids)),
        np.array([record[2] if len(record) > 2 else np.nan for record in records], float),
        np.full(len(ids), np.nan),
    )


def labels_of(*records):
    """From (id, milliseconds, value)."""
    return Labels(
        blobs_of(str(record[0]).encode() for record in records),
        np.array([EPOCH_MS + record[1] for record in records], np.int64),
        np.array([record[2] for record in records], float),
        np.ones(len(records)),
    )


def fingerprint(parts):
    """States by name, in a form that is equal only if they are equal bit for bit."""
    return {
        name: (state.values, {key: (array.shape, array.tobytes()) for key, array in state.arrays.items()})
        for name, state in parts.items()
    }
