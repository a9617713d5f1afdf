"""Whether one feature of the newest events all but gives their label, or every one of them is positive."""

from collections.abc import Iterator, Sequence

import numpy as np
from confluent_kafka import Message

from occfm.kernels.arrays import Floats
from occfm_worker.checks.findings import Finding
from occfm_worker.checks.records import decode_now
from occfm_worker.codecs.decoder import Decoder
from occfm_worker.engine.records import Events, Labels
from occfm_worker.leaks import LeakSample
from occfm_worker.settings.event_types import one_class
from occfm_worker.settings.root import Settings

_MOST_NEGATIVES = 5000
_FEWEST_EVENTS = 100


class OutcomeCheck:
    """Fills a `LeakSample` with events that `labels` give an outcome or, with None, that carry their own."""

    def __init__(self, decoder: Decoder[Events], labels: Labels | None, settings: Settings) -> None:
        self._decoder = decoder
        self._labels = labels
        self._settings = settings
        self._is_implicit = settings.labels.mode == "implicit"
        self._label_by_id: dict[bytes, float] = {}
        if labels is not None:
            for event_id, value in zip(labels.ids.tolist(), labels.value.tolist(), strict=True):
                # As in the join, the first label counts, but a positive corrects a 0.
                if event_id not in self._label_by_id or self._label_by_id[event_id] <= 0 < value:
                    self._label_by_id[event_id] = value
        self._sample = LeakSample()
        self._negatives_sampled = 0
        self._covered = 0
        """In implicit mode, how many events would have their label among `labels`, if they had one."""
        self._covered_negatives = 0
        """How many of those have no positive label."""

    def add(self, messages: Sequence[Message]) -> None:
        """Looks at the next messages of the features topic."""
        decoded = decode_now(self._decoder, messages, self._settings)
        outcomes = self._outcomes_of(decoded.records)
        known = np.flatnonzero(~np.isnan(outcomes))
        kept_messages = [messages[place] for place in decoded.accepted[known]]
        rows = decoded.records.features.take(known)
        self._sample.add(rows, lambda row: self._decoder.names(kept_messages[row]), outcomes[known])
        self._negatives_sampled += int(np.sum(outcomes == 0))

    def findings(self) -> Iterator[Finding]:
        """The warnings about all that was added."""
        if self._covered >= _FEWEST_EVENTS and not self._covered_negatives:
            yield Finding("warning", *one_class("event", "implicit", is_positive=True))
        if leak := self._sample.warning():
            advice = "if it is not known when an event is scored, take it out of input.features"
            yield Finding("warning", leak, advice)

    def _outcomes_of(self, events: Events) -> Floats:
        """Each event's label, or NaN if it is unknown or enough negatives have been sampled."""
        if self._labels is None:
            return np.where(events.is_shown, events.label, np.nan)
        outcomes = np.array([self._label_by_id.get(event_id, np.nan) for event_id in events.ids.tolist()])
        outcomes[~events.is_shown] = np.nan
        if self._is_implicit:
            # An older event's label may lie before the sampled ones, and a newer one's may be still to come.
            first_ms, median_ms = np.quantile(self._labels.time_ms, [0, 0.5])
            is_covered = events.is_shown & (events.time_ms >= first_ms) & (events.time_ms <= median_ms)
            self._covered += int(is_covered.sum())
            self._covered_negatives += int(np.sum(is_covered & (outcomes != 1)))
            unlabelled = np.flatnonzero(is_covered & np.isnan(outcomes))
            room = max(0, _MOST_NEGATIVES - self._negatives_sampled)
            outcomes[unlabelled[:room]] = 0
        return outcomes
