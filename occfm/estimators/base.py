"""What the regressor and the classifier share."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from occfm.analysis.explain import Explanation, explain, named
from occfm.estimators.forecast import Forecast
from occfm.estimators.inputs import InputReader, Inputs, column_keys, is_records
from occfm.estimators.locking import exclusive
from occfm.estimators.misfit import MisfitWatch
from occfm.estimators.shuffling import learn_shuffled
from occfm.features.encoding import names_by_key
from occfm.features.keys import FIRST_GIVEN
from occfm.features.mapper import MappedRecords, Record
from occfm.features.rows import Rows
from occfm.features.signature import Kind, Signature
from occfm.features.tags import tag_of
from occfm.kernels.arrays import Bools, Floats
from occfm.ranking.policy import Policy, Ranking
from occfm.ranking.uncertainty import deviations_of
from occfm.scoring.requests import listed
from occfm.solvers.checks import check_operations
from occfm.solvers.factors import select
from occfm.solvers.learner import Factors, Learner, Options, PredictionSnapshots, Task, in_order
from occfm.solvers.losses import probabilities, sigmoid
from occfm.solvers.registry import new_learner
from occfm.solvers.saving import learner_of, model_state
from occfm.storage.model_file import FilePath, write_state
from occfm.storage.state import State

_COLUMN_ATTRIBUTES = ("n_features_in_", "feature_names_in_")


class OnlineEstimator(BaseEstimator):  # type: ignore[misc]
    """A learner behind scikit-learn's and River's methods. Subclasses say what a label and a score mean."""

    _TASK: ClassVar[Task]
    _learner: Learner
    _signature: Signature
    _reading: Mapping[str, Any] = MappingProxyType({})
    """The `mapping` and `ignore` of the file that it was loaded from. They go back into any that it saves."""
    _watch: MisfitWatch | None = None

    def __init__(
        self,
        *,
        solver: str = "adaptive",
        radius: float | Literal["auto"] = "auto",
        rank: int | None = None,
        eta: float | None = None,
        block: int | None = None,
        max_features: int = Options.max_features,
        max_pairs: int = Options.max_pairs,
        epochs: int = 1,
        kinds: Mapping[str, str] | None = None,
        position: str | None = None,
    ) -> None:
        self.solver = solver
        self.radius = radius
        self.rank = rank
        self.eta = eta
        self.block = block
        self.max_features = max_features
        self.max_pairs = max_pairs
        self.epochs = epochs
        self.kinds = kinds
        self.position = position

    @property
    def signature_(self) -> list[dict[str, Any]]:
        """The model's fields, each with its `name`, `kind`, `unit`, `list` and `usually_present`."""
        check_is_fitted(self)
        return self._signature.described()

    @exclusive
    def rerank(
        self,
        records: Iterable[Record],
        context: Record | None = None,
        k: int | None = None,
        explore: bool | float = True,
        seed: int | None = None,
    ) -> Ranking:
        """Choose `k` of the records to show, as `Scorer.rerank` does. It works before any learning.

        A classifier ranks by the probability of `classes_[1]`.
        """
        policy = Policy.of(k, explore, seed)
        mapped = self._reader(holds_position=True).of_request(listed(records), context)
        rows = self._to_score(mapped.events.joined())
        learner = self._learner_so_far()
        scores = learner.predict(rows)
        order, propensities = policy.draw(scores, deviations_of(learner, rows, scores))
        predictions = probabilities(scores) if self._TASK == "classification" else scores
        return Ranking(order, predictions, propensities)

    @exclusive
    def explain_one(self, x: Record) -> Explanation[str]:
        """Split the score (for a classifier, the log-odds) among the example's features and their pairs."""
        check_is_fitted(self)
        mapped = self._mapped_one(x, holds_position=True)
        names = names_by_key(mapped.named()[0])
        return named(explain(self._learner, self._to_score(mapped.events.joined())), names)

    @exclusive
    def factors(self, features: Record | None = None) -> Factors:
        """The model's matrix, over scaled features, as `w0`, `w`, `u`, `signs` and `diagonal`.

        There is a row for each of `features`, given as to `learn_one`. By default there is one for each
        column of a numeric X, or else for each feature that the model knows, the bins of numbers included.
        """
        check_is_fitted(self)
        if features is not None:
            # One entry at a time, since a row's features come by kind and not in the order given.
            entries = [{name: value} for name, value in features.items()]
            return self._learner.factors(self._reader(holds_position=False).of_table(entries).rows.keys)
        whole = self._learner.factors()
        keys = column_keys(getattr(self, "n_features_in_", 0), self._column_names())
        return select(whole, keys) if np.isin(whole.keys[whole.keys >= FIRST_GIVEN], keys).all() else whole

    @exclusive
    def save(self, path: FilePath) -> None:
        """Write a model file, which `occfm.load` reads and a worker can start from."""
        check_is_fitted(self)
        values, arrays, _ = model_state(self._learner)
        fitted = {
            name: np.asarray(getattr(self, name)).tolist()
            for name in ("epochs", "classes_", *_COLUMN_ATTRIBUTES)
            if hasattr(self, name)
        }
        reading = {**self._reading, "signature": self._signature.stored()}
        if self.position is not None:
            reading["position"] = self.position
        if self.kinds:
            fitted["kinds"] = dict(self.kinds)
        write_state(State({**values, **reading, "estimator": fitted}, arrays), path)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learner")

    def _more_tags(self) -> set[str]:
        """River asks for these."""
        return set()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    @exclusive
    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        attributes.pop("_watch", None)
        if "_learner" in attributes:
            attributes["_learner"] = model_state(self._learner).copy()
            attributes["_signature"] = self._signature.stored()
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # Pickles of formats 1 and 2 have neither these two parameters nor a signature.
        super().__setstate__({"kinds": None, "position": None} | attributes)
        if "_learner" in attributes:
            self._learner = learner_of(attributes["_learner"].copy())
            self._signature = Signature.restore(attributes.get("_signature"))

    @classmethod
    def _from_state(cls, state: State) -> Self:
        learner = learner_of(state)
        fitted = state.values.get("estimator", {})
        options = dataclasses.asdict(learner.options)
        del options["task"]
        position = state.values.get("position")
        estimator = cls(
            **options, epochs=fitted.get("epochs", 1), kinds=fitted.get("kinds"), position=position
        )
        estimator._learner = learner
        estimator._signature = Signature.restore(state.values.get("signature"))
        estimator._reading = {
            name: state.values[name] for name in state.values.keys() & {"mapping", "ignore"}
        }
        estimator._watch = MisfitWatch(state) if learner.summary().features else None
        if "n_features_in_" in fitted:
            estimator.n_features_in_ = fitted["n_features_in_"]
        if "feature_names_in_" in fitted:
            estimator.feature_names_in_ = np.array(fitted["feature_names_in_"], object)
        if cls._TASK == "classification":
            estimator.classes_ = np.array(fitted.get("classes_", [0, 1]))
        return estimator

    def _fit(self, table: Any, labels: Floats, sample_weight: Any) -> None:
        """Nothing changes until all has gone well, so a refused call leaves the old model in place."""
        if not isinstance(self.epochs, int | np.integer) or self.epochs < 1:
            raise ValueError(f"epochs must be a whole number of at least 1, not {self.epochs!r}")
        learner = self._new_learner()
        signature = Signature()
        reader = InputReader(signature, None, self._kinds(), self.position, None, holds_position=False)
        rows, new_fields = reader.of_table(table)
        signature.add(new_fields)
        # All rows are counted before any is marked, so that their order does not matter.
        signature.observe(rows)
        rows = signature.presence.mark(rows)
        weights = _weights(sample_weight, rows, labels)
        check_operations(self._TASK, rows, in_order(labels, weights))
        is_shown = self._are_shown(rows)
        if not is_shown.any():
            raise ValueError(f"no row has a position in {self.position!r}, so none counts as shown")
        weights *= is_shown
        if not weights.any():
            raise ValueError("every sample weight is zero, so there is nothing to learn from")
        learn_shuffled(learner, rows, labels, weights, self.epochs)
        self._learner = learner
        self._signature = signature
        for name in ("_reading", "_watch"):
            self.__dict__.pop(name, None)
        self._note_columns(table)

    def _partial_fit(self, table: Any, labels: Floats, sample_weight: Any) -> None:
        is_first = not self.__sklearn_is_fitted__()
        inputs = self._inputs(table, holds_position=False)
        weights = _weights(sample_weight, inputs.rows, labels)
        with self._observed(inputs) as rows:
            self._learn(rows, labels, weights)
        if is_first:
            self._note_columns(table)

    def _learn_one(self, x: Record, label: float, weight: float) -> None:
        mapped = self._mapped_one(x, holds_position=False)
        with self._observed(Inputs(mapped.events.joined(), mapped.new_fields)) as rows:
            self._learn(rows, np.array([label], np.float64), np.array([weight], np.float64))

    def _forecast_one(self, x: Record) -> Forecast:
        mapped = self._mapped_one(x, holds_position=False)
        snapshot = np.zeros((1, self._learner_so_far().snapshot_bytes), np.uint8)
        snapshots = PredictionSnapshots(snapshot, np.zeros(1, np.int64), np.ones(1, bool))
        with self._observed(Inputs(mapped.events.joined(), mapped.new_fields)) as rows:
            score = float(self._learn(rows, np.zeros(1), np.zeros(1), snapshots)[0])
        return Forecast(sigmoid(score) if self._TASK == "classification" else score, rows, snapshot)

    def _learn_from(self, forecast: Forecast, label: float, weight: float) -> None:
        snapshots = PredictionSnapshots(forecast._receipt, np.zeros(1, np.int64), np.zeros(1, bool))
        signature = self._signature_so_far()
        self._learn(forecast._rows, np.array([label], np.float64), np.array([weight], np.float64), snapshots)
        self._signature = signature

    @contextlib.contextmanager
    def _observed(self, inputs: Inputs) -> Iterator[Rows]:
        """The rows to learn from. The signature takes them in, unless the block raises."""
        signature = self._signature_so_far()
        with signature.taken_back_on_failure():
            signature.add(inputs.new_fields)
            yield self._watched(signature.observe(inputs.rows))
        self._signature = signature

    def _learn(
        self, rows: Rows, labels: Floats, weights: Floats, snapshots: PredictionSnapshots | None = None
    ) -> Floats:
        learner = self._learner_so_far()
        scores = learner.run(rows, in_order(labels, weights * self._are_shown(rows)), snapshots).scores
        self._learner = learner
        return scores

    def _are_shown(self, rows: Rows) -> Bools:
        """A row whose `position` is null was only a candidate, and is not learned."""
        if self.position is None:
            return np.ones(rows.size, bool)
        bounds, _, _, tags = rows.trimmed()
        return np.diff(np.searchsorted(np.flatnonzero(tags == tag_of(self.position)), bounds)) > 0

    def _scores(self, table: Any) -> Floats:
        check_is_fitted(self)
        return self._learner.predict(self._to_score(self._inputs(table, holds_position=True).rows))

    def _score_one(self, x: Record) -> float:
        rows = self._mapped_one(x, holds_position=True).events.joined()
        return float(self._learner_so_far().predict(self._to_score(rows))[0])

    def _to_score(self, rows: Rows) -> Rows:
        return self._watched(self._signature_so_far().presence.mark(rows))

    def _signature_so_far(self) -> Signature:
        return self._signature if self.__sklearn_is_fitted__() else Signature()

    def _learner_so_far(self) -> Learner:
        return self._learner if self.__sklearn_is_fitted__() else self._new_learner()

    def _new_learner(self) -> Learner:
        # A grid search may hand over numpy's scalars, which JSON cannot hold.
        given = {name: getattr(self, name) for name in Options.__dataclass_fields__ if name != "task"}
        plain = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()
        }
        return new_learner(Options(self._TASK, **plain))

    def _kinds(self) -> dict[str, Kind]:
        choices = [str(kind) for kind in Kind if kind is not Kind.BOTH]
        for name, kind in (self.kinds or {}).items():
            if kind not in choices:
                raise ValueError(f"kinds[{name!r}] must be one of {choices}, not {kind!r}")
        return {name: Kind(kind) for name, kind in (self.kinds or {}).items()}

    def _reader(self, *, holds_position: bool) -> InputReader:
        knows = self._learner.has_feature if self.__sklearn_is_fitted__() else None
        return InputReader(
            self._signature_so_far(),
            self._reading.get("mapping"),
            self._kinds(),
            self.position,
            knows,
            holds_position=holds_position,
        )

    def _mapped_one(self, x: Record, *, holds_position: bool) -> MappedRecords:
        mapped = self._reader(holds_position=holds_position).of_records([x])
        if mapped.events.own.size != 1:
            raise ValueError(
                f"the record has {mapped.events.own.size} items to explode, so give it in a list"
            )
        return mapped

    def _inputs(self, table: Any, *, holds_position: bool) -> Inputs:
        reader = self._reader(holds_position=holds_position)
        if is_records(table) or not hasattr(self, "n_features_in_"):
            return reader.of_table(table)
        names = self._column_names()
        if not hasattr(table, "columns"):
            inputs = reader.of_table(table, names)
            validate_data(self, table, reset=False, skip_check_array=True)
            return inputs
        if holds_position and names and self.position in names and self.position not in table.columns:
            table = table.copy()
            table.insert(names.index(self.position), self.position, None)
        validate_data(self, table, reset=False, skip_check_array=True)
        if names is None:  # A model that learned from indexed columns has no use for a frame's names.
            table = (
                table.to_numpy(np.float64, na_value=np.nan) if hasattr(table, "iloc") else np.asarray(table)
            )
        return reader.of_table(table, names)

    def _watched(self, rows: Rows) -> Rows:
        if self._watch is not None and self._watch.is_done_after(rows):
            self._watch = None
        return rows

    def _column_names(self) -> list[str] | None:
        return list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None

    def _note_columns(self, table: Any) -> None:
        for name in _COLUMN_ATTRIBUTES:
            self.__dict__.pop(name, None)
        if not is_records(table):
            validate_data(self, table, skip_check_array=True)


def target_column(y: Iterable[Any] | None) -> Any:
    """`y` as a one-dimensional array."""
    if y is None:
        raise ValueError("the estimator requires y to be passed, but the target y is None")
    return column_or_1d(y, warn=True)


def _weights(sample_weight: Any, rows: Rows, labels: Floats) -> Floats:
    check_consistent_length(rows.bounds[1:], labels)
    given = np.asarray(1.0 if sample_weight is None else sample_weight, np.float64)
    if given.shape not in ((), (rows.size,)):
        raise ValueError(f"sample_weight must have the shape ({rows.size},), not {given.shape}")
    return np.full(rows.size, given)
