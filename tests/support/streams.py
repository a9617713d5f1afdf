"""Small streams of records for the engine."""

import numpy as np

from occfm.features.keys import category_key
from occfm.features.rows import rows_of
from occfm_worker.engine.records import Events, Fields, Labels, blobs_of
from occfm_worker.engine.tags import tag_of

EPOCH_MS = 1_750_000_000_000


def events_of(*records):
    """From (id, milliseconds) or (id, milliseconds, inline label). The features follow from the id."""
    ids = [str(record[0]) for record in records]
    features = [
        [(f"f{field}", str(sum(name.encode()) % (3 + field))) for field in range(1 + len(name) % 3)]
        for name in ids
    ]
    rows = rows_of([(category_key(*pair), 1.0) for pair in pairs] for pairs in features)
    tags = np.array([tag_of(field) for pairs in features for field, _ in pairs], np.uint32)
    return Events(
        blobs_of(name.encode() for name in ids),
        np.array([EPOCH_MS + record[1] for record in records], np.int64),
        rows,
        np.ones(len(ids)),
        np.array([record[2] if len(record) > 2 else np.nan for record in records], float),
        np.full(len(ids), np.nan),
        fields=Fields.of(
            rows.bounds, tags, lambda row: {category_key(*p): "=".join(p) for p in features[row]}
        ),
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
