"""One version of a model, with all that it takes to score records by it."""

import functools
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from occfm.features.mapper import EventRows, RecordMapper
from occfm.features.presence import warm_up_marking
from occfm.features.rows import Rows
from occfm.features.signature import Signature
from occfm.kernels.arrays import Floats, Keys
from occfm.ranking.policy import Policy, Ranking
from occfm.ranking.uncertainty import deviations_of
from occfm.scoring.compact import NO_CONTEXT, CompactModel
from occfm.scoring.snapshots import ensemble_of, model_snapshot
from occfm.solvers.learner import Factors, Learner, Task
from occfm.solvers.losses import probabilities
from occfm.solvers.saving import learner_of, model_state
from occfm.storage.checked import count_in, require
from occfm.storage.location import StorageLocation
from occfm.storage.model_file import CorruptFile
from occfm.storage.state import State


def _snapshot_of(model: State) -> State:
    """A model file as a worker would publish it, which for the default solver is far smaller."""
    learner = learner_of(model)
    ensemble = ensemble_of(learner)
    published = model_state(learner) if ensemble is None else model_snapshot(ensemble)
    about = {key: value for key, value in model.values.items() if key != "learner"}
    about |= {"task": learner.options.task, "version": 0, "time_ms": 0}
    return State(about | published.values, published.arrays)


class KnownKeys:
    """The keys of the features that a model of any solver has learned."""

    def __init__(self, model: State) -> None:
        tables = [array for name, array in model.arrays.items() if name.endswith("table/keys")]
        self._keys = np.sort(np.concatenate([*tables, np.zeros(1, np.uint64)]))

    def has(self, key: int) -> bool:
        """Whether the model has learned the feature with this key."""
        return bool(self._keys[np.searchsorted(self._keys, np.uint64(key), "right") - 1] == np.uint64(key))

    def count_in(self, rows: Rows) -> tuple[int, int]:
        """How many features the rows have, and how many of those are known."""
        span = slice(rows.bounds[0], rows.bounds[-1])
        keys = rows.keys[span][rows.values[span] != 0]
        nearest = self._keys[np.searchsorted(self._keys, keys, "right") - 1]
        return len(keys), int(np.count_nonzero(nearest == keys))


class LearnerModel:
    """Stands in for a `CompactModel`, for the solvers that have none."""

    def __init__(self, learner: Learner, model: State) -> None:
        self._learner = learner
        self._known = KnownKeys(model)

    def score(self, rows: Rows, context: Rows) -> tuple[Floats, int] | None:
        """As `CompactModel.score`, but no context can be scored apart from its rows."""
        if context.bounds[1] > context.bounds[0]:
            return None
        features, known = self._known.count_in(rows)
        return self.predict(rows), features - known

    def predict(self, rows: Rows) -> Floats:
        return self._learner.predict(rows)

    def scale(self, row: Rows) -> Rows:
        return self._learner.scale(row)

    def has_feature(self, key: int) -> bool:
        return self._learner.has_feature(key)

    def factors(self, among: Keys) -> Factors:
        return self._learner.factors(among)


class Assessment(NamedTuple):
    """What a model makes of some candidates, in log-odds or in the label's unit."""

    scores: Floats
    deviations: Floats
    unknown: int
    """How many of their features the model does not know."""


@dataclass(frozen=True)
class Version:
    """A model that never changes, with the mapper that turns records into its features."""

    model: CompactModel | LearnerModel
    reading: Mapping[str, Any]
    """The model's `mapping`, `ignore` and `position`, as far as it has them."""
    signature: Signature
    task: Task
    number: int | None
    """The worker's step that ended with this model."""
    time_s: float
    """When it was last known to be the newest."""
    snapshot: State | None = None
    """For one that a model file gave, what `restored` makes it from again."""

    @functools.cached_property
    def mapper(self) -> RecordMapper:
        """Turns records into this version's features."""
        options = dict(self.reading)
        knows = functools.lru_cache(1 << 12)(self.model.has_feature)
        try:
            return RecordMapper.of_mapping(
                options.pop("mapping", None), signature=self.signature, knows=knows, **options
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CorruptFile(f"the model's mapping is unsound: {error!r}") from None

    @classmethod
    def at(cls, url: str, options: Mapping[str, Any]) -> Self:
        """The version in the model file at a path or an fsspec URL."""
        place = StorageLocation(url, options)
        state = place.read_state("")
        if state.version == 1 and "estimator" not in state.values:
            problem = "is from 0.1.0 and holds no mapping, so every entry of a record is taken as a feature"
            warnings.warn(
                f"{place.url()} {problem}. If a worker saved it, export the model anew", stacklevel=3
            )
        return cls.restored(
            _snapshot_of(state), state.values.get("version"), place.modified_s("") or time.time()
        )

    @classmethod
    def restored(cls, snapshot: State, number: int | None, time_s: float) -> Self:
        """The version that has this `snapshot`."""
        return replace(cls.published(snapshot), number=number, time_s=time_s, snapshot=snapshot)

    @classmethod
    def _of_model_file(cls, state: State, time_s: float) -> Self:
        learner = learner_of(state)
        ensemble = ensemble_of(learner)
        model = (
            LearnerModel(learner, state) if ensemble is None else CompactModel.of(model_snapshot(ensemble))
        )
        number = state.values.get("version")
        return cls(model, *_reading_of(state), learner.options.task, number, time_s)._warmed_up()

    @classmethod
    def published(cls, snapshot: State) -> Self:
        """The version in a published snapshot. For a solver with no compact form, that is a model file."""
        time_s = count_in(snapshot, "time_ms") / 1000
        if "learner" in snapshot.values:
            return cls._of_model_file(snapshot, time_s)
        require(snapshot.values.get("task") in ("classification", "regression"), "it has no task")
        task = snapshot.values["task"]
        number = count_in(snapshot, "version")
        return cls(CompactModel.of(snapshot), *_reading_of(snapshot), task, number, time_s)._warmed_up()

    @property
    def age_s(self) -> float:
        """The seconds since it was last known to be the newest."""
        return max(time.time() - self.time_s, 0.0)

    def after(self, delta: State) -> Self:
        """The next version, which a published delta leads to."""
        number = count_in(delta, "version")
        time_s = count_in(delta, "time_ms") / 1000
        require(isinstance(self.model, CompactModel), "it changes a model that is only published whole")
        assert isinstance(self.model, CompactModel)
        # A delta has the signature only if that has changed.
        signature = (
            Signature.restore(delta.values["signature"]) if "signature" in delta.values else self.signature
        )
        return replace(self, model=self.model.after(delta), signature=signature, number=number, time_s=time_s)

    def score(self, events: EventRows) -> tuple[Floats, int]:
        """Probabilities or estimates, and how many of the events' features the model does not know."""
        scores, unknown = self._raw_scores(self.marked(events))
        return self.predictions(scores), unknown

    def rerank(self, events: EventRows, policy: Policy) -> tuple[Ranking, int]:
        """The events to show, and how many of the events' features the model does not know."""
        scores, deviations, unknown = self.assess(events)
        order, propensities = policy.draw(scores, deviations)
        return Ranking(order, self.predictions(scores), propensities), unknown

    def assess(self, events: EventRows) -> Assessment:
        """The scores of events that compete with each other, and how unsure the model is of each."""
        events = self.marked(events)
        scores, unknown = self._raw_scores(events)
        candidates = events.own if events.shared.size == 1 else events.joined()
        return Assessment(scores, deviations_of(self.model, candidates, scores), unknown)

    def predictions(self, scores: Floats) -> Floats:
        """Probabilities for a classifier's log-odds. A regression's scores are its estimates already."""
        return probabilities(scores) if self.task == "classification" else scores

    def marked(self, events: EventRows) -> EventRows:
        """The events as the model sees them, with the zeros of optional numbers marked."""
        mark = self.signature.presence.mark
        return events._replace(own=mark(events.own), shared=mark(events.shared))

    def _raw_scores(self, marked: EventRows) -> tuple[Floats, int]:
        scored = self.model.score(marked.own, marked.shared) if marked.shared.size == 1 else None
        if scored is None:
            scored = self.model.score(marked.joined(), NO_CONTEXT)
            assert scored is not None
        return scored

    def _warmed_up(self) -> Self:
        """Load or compile the kernels now, and not within a request."""
        self.mapper.map([], holds_position=True)
        events = RecordMapper().map([{"text": "", "number": 1.0}]).events
        warm_up_marking(events.own)
        self.rerank(events, Policy.of())
        self.model.scale(events.joined())
        return self


def _reading_of(model: State) -> tuple[dict[str, Any], Signature]:
    """How a model file, or a published snapshot, says that records are read."""
    reading = {
        key: model.values[key]
        for key in ("mapping", "ignore", "position")
        if model.values.get(key) is not None
    }
    return reading, Signature.restore(model.values.get("signature"))
