"""Small random streams, and dense forms of models, for the tests of every solver."""

import numpy as np

from occfm.features.keys import category_key, index_key, numeric_key
from occfm.features.rows import Rows, rows_of
from occfm.features.tags import tag_of
from occfm.solvers.factors import interactions
from occfm.solvers.learner import in_order
from occfm.solvers.losses import losses


def mixed_examples(task, count, seed=0, levels=6):
    """Lists of (key, value) with every kind of feature, and labels that depend on pairs of them."""
    random = np.random.default_rng(seed)
    table = random.normal(size=(levels, 1)) * random.normal(size=levels) + random.normal(size=levels)
    examples, scores = [], np.empty(count)
    for row in range(count):
        user, item = random.integers(levels, size=2)
        size = random.normal()
        extras = [(index_key(int(i)), random.uniform(0.5, 2)) for i in np.flatnonzero(random.random(4) < 0.3)]
        named = [(category_key("user", str(user)), 1.0), (category_key("item", str(item)), 1.0)]
        examples.append([*named, (numeric_key("size"), 30 * size), *extras])
        scores[row] = table[user, item] + size
    if task == "regression":
        return examples, 2 + scores + random.normal(0, 0.5, count)
    return examples, (scores + random.logistic(size=count) > 0).astype(float)


def mixed_stream(task, count, seed=0, levels=6):
    examples, labels = mixed_examples(task, count, seed, levels)
    rows = rows_of(examples)
    for field in ("user", "item"):
        keys = np.array([category_key(field, str(level)) for level in range(levels)], np.uint64)
        rows.tags[np.isin(rows.keys, keys)] = tag_of(field)
    return rows, labels


def column_rows(**columns):
    """Rows from columns by name. One of whole numbers is a categorical field, and any other is a number."""
    keys, values = [], []
    for name, column in columns.items():
        if column.dtype.kind == "i":
            levels, places = np.unique(column, return_inverse=True)
            keys.append(np.array([category_key(name, str(level)) for level in levels], np.uint64)[places])
            values.append(np.ones(len(column)))
        else:
            keys.append(np.full(len(column), numeric_key(name), np.uint64))
            values.append(column)
    count = len(keys[0])
    return Rows(
        np.arange(count + 1) * len(keys),
        np.column_stack(keys).ravel(),
        np.column_stack(values).astype(np.float32).ravel(),
        np.tile(np.array([tag_of(name) for name in columns], np.uint32), count),
    )


def capturing(labels, weights=None):
    return in_order(labels, weights)._replace(capture=np.ones(len(labels), bool))


def online_losses(learner, rows, labels):
    return losses(learner.options.task, learner.run(rows, in_order(labels)).scores, labels)


def dense_matrix(factors):
    """C, with the constant last."""
    w = factors.w[:, None]
    return np.block([[interactions(factors), w], [w.T, np.array([[2 * factors.w0]])]])


def dense_rows(rows, keys):
    """x̂ for each row, over these keys and then the constant. Other features are left out."""
    places = {key: place for place, key in enumerate(keys.tolist())}
    dense = np.zeros((rows.size, len(keys) + 1))
    dense[:, -1] = 1
    for row in range(rows.size):
        for at in range(rows.bounds[row], rows.bounds[row + 1]):
            if (key := int(rows.keys[at])) in places:
                dense[row, places[key]] += rows.values[at]
    return dense


def dense_scores(factors, rows):
    x = dense_rows(rows, factors.keys)
    return 0.5 * np.einsum("ni,ij,nj->n", x, dense_matrix(factors), x)


def nuclear_norm(matrix):
    return np.abs(np.linalg.eigvalsh(matrix)).sum()


def fingerprint(owner):
    """Every bit of `owner.state()`, in a form that compares with ==."""
    values, arrays, _ = owner.state()
    return repr(values), {name: (array.shape, array.tobytes()) for name, array in arrays.items()}
