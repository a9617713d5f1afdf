"""Keeps what `rules/window.py` works on: between steps, in checkpoints, and through a reshard."""

from collections.abc import Sequence

import numpy as np

from occfm.storage.checked import array_in, require_within
from occfm.storage.records import fill_record, new_record, record_state
from occfm.storage.state import State, nest
from occfm_worker.engine.join.rules.window import CLOSED_ID, SAMPLE_SHAPE, SHORTEST_WINDOW_MS, WINDOW
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.section import millis

_FIELDS = CLOSED_ID.names or ()
_STAGE_SPAN_FACTOR = 64


class LabelWindow:
    """The labels' delays, the sample of closed ids, and the window that follows from them."""

    def __init__(self) -> None:
        self.record = new_record(WINDOW)
        self.closed_ids = np.zeros(SAMPLE_SHAPE, CLOSED_ID)

    def in_force_ms(self, settings: LabelSettings) -> int:
        """How long an event waits now."""
        window_ms = millis(settings.least_window)
        return max(window_ms, int(self.record["window_ms"])) if settings.follows_delays else window_ms

    def stage_span_ms(self, settings: LabelSettings) -> int:
        """The age at which early learning's last stage ends.

        With another span the estimate of the delays starts again. So a window that may widen has one of only
        a few, which lie far apart.
        """
        window_ms = self.in_force_ms(settings)
        if not settings.follows_delays:
            return window_ms
        span_ms = SHORTEST_WINDOW_MS
        while span_ms < window_ms:
            span_ms *= _STAGE_SPAN_FACTOR
        return span_ms

    def inherit(self, sources: Sequence["LabelWindow"]) -> None:
        """Go on with the longest window of other joins, and with the closed ids of all."""
        longest = max(sources, key=lambda source: source.record["window_ms"])
        fill_record(self.record, record_state(longest.record))
        self.record["fitted_flow_ms"] = 0
        closed_ids = np.zeros(SAMPLE_SHAPE, CLOSED_ID)
        for source in sources:
            np.copyto(closed_ids, source.closed_ids, where=source.closed_ids["weight"] > 0)
        self.closed_ids = closed_ids

    def state(self) -> State:
        slots = np.flatnonzero(self.closed_ids["weight"])
        used = self.closed_ids.take(slots)
        sample = State({}, {"slots": slots} | {name: used[name].copy() for name in _FIELDS})
        return nest(delays=record_state(self.record), sample=sample)

    def restore(self, state: State) -> None:
        fill_record(self.record, state.part("delays"))
        sample = state.part("sample")
        slots = array_in(sample, "slots", np.int64, (None,))
        require_within("slots", slots, 0, self.closed_ids.size)
        for name in _FIELDS:
            self.closed_ids.reshape(-1)[name][slots] = array_in(sample, name, CLOSED_ID[name], slots.shape)
