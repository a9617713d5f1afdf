"""Scoring and ranking by a value that is made of several applications' predictions."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np

from occfm.features.mapper import EventRows, Record
from occfm.kernels.arrays import Floats
from occfm.ranking.formula import Formula
from occfm.ranking.policy import Policy, Ranking
from occfm.scoring.requests import RecordError, listed, map_request
from occfm.scoring.scorer import Scorer
from occfm.scoring.version import Version
from occfm.storage.model_file import FilePath


class Valuation(NamedTuple):
    """A formula, with one version of each of its applications' models.

    Its methods also return how many of the features each model does not know.
    """

    formula: Formula
    versions: Mapping[str, Version]

    def events(self, read: Callable[[Version], EventRows]) -> dict[str, EventRows]:
        """A request as each model reads it, since each has its own mapping. Raises `RecordError`."""
        events = {}
        for name, version in self.versions.items():
            try:
                events[name] = read(version)
            except RecordError as error:
                raise RecordError(error.index, error.field, f"for {name}, {error.args[2]}") from None
        counts = {name: each.own.size for name, each in events.items()}
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{count} for {name}" for name, count in counts.items())
            raise RecordError(
                0, None, f"the applications must explode records alike, but the items are {found}"
            )
        return events

    def score(self, events: Mapping[str, EventRows]) -> tuple[Floats, dict[str, int]]:
        """Each event's value."""
        predictions, unknown = {}, {}
        for name, version in self.versions.items():
            predictions[name], unknown[name] = version.score(events[name])
        return self.formula.of(predictions), unknown

    def rerank(self, events: Mapping[str, EventRows], policy: Policy) -> tuple[Ranking, dict[str, int]]:
        """The events to show. Each model's doubts count by how much they could add to an event's value."""
        assessed = {name: version.assess(events[name]) for name, version in self.versions.items()}
        predictions = {name: self.versions[name].predictions(each.scores) for name, each in assessed.items()}
        values = self.formula.of(predictions)
        variances = np.zeros(len(values))
        for name, each in assessed.items():
            # A higher prediction may lower the value, as that of a refund does.
            ends = (self.versions[name].predictions(each.scores + side * each.deviations) for side in (-1, 1))
            best = np.maximum(*(self.formula.of(predictions | {name: end}) for end in ends))
            variances += (best - values) ** 2
        order, propensities = policy.draw(values, np.sqrt(variances))
        return Ranking(order, values, propensities), {name: each.unknown for name, each in assessed.items()}


class ValueScorer:
    """Scores and ranks records by a weighted sum of products, such as `0.1 * click + purchase * amount`.

    Each name in the formula is an application, and stands for its probability or estimate. `scorers` has a
    `Scorer` for each. Threads may share it.
    """

    def __init__(self, formula: str, scorers: Mapping[str, Scorer]) -> None:
        self._formula = Formula.parse(formula)
        for name in self._formula.applications:
            if name not in scorers:
                raise ValueError(
                    f"the formula names {name}, but the scorers are {', '.join(scorers) or 'none'}"
                )
            if not isinstance(scorers[name], Scorer):
                raise TypeError(f"{name} must be a Scorer, not {type(scorers[name]).__name__}")
        self.scorers = {name: scorers[name] for name in self._formula.applications}
        """By application. Each tells its own `version` and `age`."""

    @classmethod
    def follow(
        cls,
        store: FilePath,
        formula: str,
        *,
        timeout: float = 30.0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Follow each of the formula's applications in one store, as `Scorer.follow` does, until `close`."""
        deadline_s = time.monotonic() + timeout
        scorers = {}
        with ExitStack() as begun:
            for name in Formula.parse(formula).applications:
                left_s = max(deadline_s - time.monotonic(), 0)
                try:
                    scorer = Scorer.follow(store, name, timeout=left_s, storage_options=storage_options)
                except TimeoutError as error:
                    cause = str(error).partition(": ")[2]
                    raise TimeoutError(
                        f"{name} has no model to follow after {timeout:g} s: {cause}"
                    ) from None
                scorers[name] = begun.enter_context(scorer)
            begun.pop_all()
        return cls(formula, scorers)

    def score(self, records: Iterable[Record], context: Record | None = None) -> Floats:
        """The value of each record. The records are given as to `Scorer.score`."""
        valuation, events = self._read(records, context)
        values, _ = valuation.score(events)
        return values

    def rerank(
        self,
        records: Iterable[Record],
        context: Record | None = None,
        k: int | None = None,
        explore: bool | float = True,
        seed: int | None = None,
    ) -> Ranking:
        """As `Scorer.rerank`, with the records' values as the `scores`."""
        policy = Policy.of(k, explore, seed)
        valuation, events = self._read(records, context)
        ranking, _ = valuation.rerank(events, policy)
        return ranking

    def close(self) -> None:
        """Close all the scorers. Their last models go on scoring."""
        for scorer in self.scorers.values():
            scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(
        self, records: Iterable[Record], context: Record | None
    ) -> tuple[Valuation, dict[str, EventRows]]:
        given = listed(records)
        valuation = Valuation(self._formula, {name: each._current() for name, each in self.scorers.items()})
        return valuation, valuation.events(lambda version: map_request(version.mapper, given, context).events)
