"""A generated ranking problem of a million features: 15 fields of a request, and 5 of each candidate."""

from typing import Any

import numpy as np

from occfm.features.mapper import RecordMapper
from occfm.features.rows import Rows
from occfm.features.signature import Signature
from occfm.solvers.learner import Learner, Options, in_order
from occfm.solvers.registry import new_learner

CANDIDATES = 200
# Each category's count of values. The ids are integers, and the others text.
_SHARED = {"user": 699_000, "page": 80_000, "city": 10_000, "model": 2000, "source": 500, "language": 100}
_SHARED |= {"country": 200, "browser": 50, "hour": 24, "system": 10, "device": 5, "slot": 4}
_OWN = {"ad": 200_000, "campaign": 7000, "topic": 100}
_SHARED_NUMBERS, _OWN_NUMBERS, _IDS = ("age", "visits", "scroll"), ("price", "quality"), ("user", "ad")
_CATEGORIES = _SHARED | _OWN

MAPPING = {
    "fields": [name for name in (*_CATEGORIES, *_SHARED_NUMBERS, *_OWN_NUMBERS) if name not in _IDS],
    "categorical": list(_IDS),
}
SCHEMA = {
    "type": "record",
    "name": "Impression",
    "fields": [
        *({"name": name, "type": "long" if name in _IDS else "string"} for name in _CATEGORIES),
        *({"name": name, "type": "double"} for name in (*_SHARED_NUMBERS, *_OWN_NUMBERS, "clicked")),
    ],
}

Record = dict[str, Any]


def impressions(count: int, seed: int) -> list[Record]:
    """Values are skewed: the commonest thousandth of a field's has a tenth of its events."""
    random = np.random.default_rng(seed)
    drawn = {name: (random.random(count) ** 3 * size).astype(int) for name, size in _CATEGORIES.items()}
    columns = {name: _values(name, numbers.tolist()) for name, numbers in drawn.items()}
    columns |= {
        name: random.lognormal(size=count).round(3).tolist() for name in _SHARED_NUMBERS + _OWN_NUMBERS
    }
    taste = np.random.default_rng(0).normal(size=(200, 100))
    log_odds = taste[drawn["country"], drawn["topic"]] + taste[drawn["hour"], drawn["browser"]] - 1
    columns["clicked"] = (log_odds + random.logistic(size=count) > 0).astype(float).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def requests(count: int) -> list[tuple[list[Record], Record]]:
    """Candidates, with their context."""
    drawn = impressions(count * CANDIDATES, seed=1)
    return [
        (
            [{name: each[name] for name in (*_OWN, *_OWN_NUMBERS)} for each in drawn[at : at + CANDIDATES]],
            {name: drawn[at][name] for name in (*_SHARED, *_SHARED_NUMBERS)},
        )
        for at in range(0, len(drawn), CANDIDATES)
    ]


def trained(**options: Any) -> Learner:
    """It has seen every value once, and then 100,000 impressions."""
    learner = new_learner(Options("classification", **options))
    for name, size in _CATEGORIES.items():
        singles = _rows([{name: value} for value in _values(name, range(size))])
        bounds = np.append(np.arange(0, size, 20), size)
        learner.run(singles._replace(bounds=bounds), in_order((np.arange(len(bounds) - 1) % 3 == 0) * 1.0))
    teach(learner, impressions(100_000, seed=0))
    return learner


def reading() -> dict[str, Any]:
    """What a worker stores with its model, for scorers to read records by."""
    signature = Signature()
    signature.add(RecordMapper.of_mapping(MAPPING).map(impressions(100, seed=0)).new_fields)
    return {"mapping": MAPPING, "signature": signature.stored()}


def teach(learner: Learner, records: list[Record]) -> None:
    learner.run(_rows(records), in_order(np.array([each["clicked"] for each in records])))


def _rows(records: list[Record]) -> Rows:
    return RecordMapper.of_mapping(MAPPING).map(records).events.own


def _values(name: str, numbers: Any) -> list[Any]:
    return list(numbers) if name in _IDS else [f"{name[0]}{number}" for number in numbers]
