"""Small streams of records for the engine."""

from dataclasses import replace

import numpy as np

from occfm.features.keys import category_key, numeric_key
from occfm.features.rows import Rows, rows_of
from occfm.features.tags import tag_of
from occfm.solvers.saving import model_state
from occfm_worker.datafiles.batch import numbered_ids
from occfm_worker.engine.records import FOREVER, Events, Labels, StepInput, Watermarks, blobs_of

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
        rows._replace(tags=tags),
        np.ones(len(ids)),
        np.array([record[2] if len(record) > 2 else np.nan for record in records], float),
        np.full(len(ids), np.nan),
    ).named_by(lambda row: {category_key(*pair): "=".join(pair) for pair in features[row]})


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


def final_fingerprint(engine):
    """Closes every window first. Until then, a waiting snapshot may or may not bear the mark of its first
    return, as `PredictionSnapshots.came_back` allows."""
    engine.step(StepInput({}, {}, Watermarks(FOREVER, FOREVER)))
    return fingerprint(engine.state())


def model_of(engine):
    return fingerprint({"model": model_state(engine.learner)})["model"]


def table_of(columns, labels, first=0):
    """Events with inline labels, a millisecond apart. Floats are numbers, and all else is a category."""
    count, names, keys, values = len(labels), {}, [], []
    for field, column in columns.items():
        if column.dtype.kind == "f":
            names[numeric_key(field)] = field
            keys.append(np.full(count, numeric_key(field), np.uint64))
        else:
            distinct, places = np.unique(column, return_inverse=True)
            own = {category_key(field, str(value)): f"{field}={value}" for value in distinct}
            names |= own
            keys.append(np.array(list(own), np.uint64)[places])
        values.append(column if column.dtype.kind == "f" else np.ones(count))
    keys, bounds = np.column_stack(keys), np.arange(count + 1) * len(columns)
    tags = np.tile(np.array([tag_of(field) for field in columns], np.uint32), count)
    return Events(
        numbered_ids(first, count),
        EPOCH_MS + first + np.arange(count),
        Rows(bounds, keys.reshape(-1), np.column_stack(values).astype(np.float32).reshape(-1), tags),
        np.ones(count),
        np.asarray(labels, float),
        np.full(count, np.nan),
    ).named_by(lambda row: {key: names[key] for key in keys[row].tolist()})


def shop(count, seed=0):
    """Columns and labels of clicks. `user.tier` and `price` matter, `slot` most, and `noise` not at all."""
    random = np.random.default_rng(seed)
    columns = {name: random.integers(size, size=count) for name, size in _SHOP.items()}
    columns["price"] = random.lognormal(3, 0.5, count)
    score = 1.5 * (columns["slot"] == 0) - 1.5 * columns["slot"] + 0.7 * columns["user.tier"] - 1.5
    score += 1.2 * ((columns["user.country"] + columns["item"]) % 2) - 0.6 * np.log(columns["price"] / 20)
    return columns, (random.random(count) < 1 / (1 + np.exp(-score))).astype(float)


_SHOP = {"slot": 4, "user.tier": 2, "user.country": 6, "item": 8, "noise": 5}


def with_late_labels(events, delay, step=500):
    """Steps in which each label comes `delay` events after its event."""
    late = Labels(events.ids, events.time_ms + delay, events.label, events.weight)
    events = replace(events, label=np.full(len(events), np.nan))
    return [
        StepInput(
            {0: events.slice(at, at + step)},
            {0: late.slice(max(at - delay, 0), max(at + step - delay, 0))},
            Watermarks(0),
        )
        for at in range(0, len(events), step)
    ]
