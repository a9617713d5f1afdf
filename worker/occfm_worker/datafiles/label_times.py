"""What a whole file says about when its labels came, which a replay must know before it starts."""

from collections.abc import Callable

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm_worker.datafiles.delay import TimeSpan, are_sent
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.engine.records import FOREVER
from occfm_worker.errors import UsageError

_CENTURY_MS = 36_500 * 86_400_000
_OR_NO_TIMES = "to go without the labels' times, give --label-delay"
_ADVICE = {
    "explicit": f"if only positives have one, use --set labels.mode=implicit; {_OR_NO_TIMES}",
    "implicit": _OR_NO_TIMES,
}


class LabelTimeSurvey:
    """Watches the labels' times of a whole file, for both of the modes in which labels can be sent.

    `explain` says where in the files a fault lies. A fault waits until its mode is asked for.
    """

    def __init__(self, explain: Callable[[BadDataError], UsageError]) -> None:
        self._explain = explain
        self._spans = dict.fromkeys(_ADVICE, TimeSpan(0, FOREVER, 0, 0, 0))
        self._faults: dict[str, UsageError] = {}
        self._negatives = 0
        self._timed_negatives = 0

    def add(self, lines: Ints, times: Ints, labels: Floats, label_times: Floats) -> None:
        """Takes the next rows. A label's time is NaN where there is none, and infinite for "never"."""
        is_negative = labels < 0.5
        self._negatives += int(np.count_nonzero(is_negative))
        self._timed_negatives += int(np.count_nonzero(is_negative & np.isfinite(label_times)))
        delays = label_times - times
        for mode, (events, first, last, longest, early) in self._spans.items():
            if mode in self._faults:
                continue
            sent = are_sent(labels, mode) & ~np.isinf(label_times)
            if fault := _first_fault(lines, times, delays, sent, mode):
                self._faults[mode] = self._explain(fault)
                continue
            self._spans[mode] = TimeSpan(
                events + len(times),
                int(min(first, times.min())),
                int(max(last, label_times[sent].max(initial=times.max()))),
                int(delays[sent].max(initial=longest)),
                early + int(np.sum(delays[sent] < 0)),
            )

    @property
    def negatives_lack_times(self) -> bool:
        """Whether most negatives have no time, as where the time is that of a click or a purchase."""
        return 2 * self._timed_negatives < self._negatives

    def span(self, mode: str) -> TimeSpan:
        """The span of the labels that `mode` sends. Raises `UsageError` if one of them has no sound time."""
        mode = "implicit" if mode == "implicit" else "explicit"
        if mode in self._faults:
            raise self._faults[mode]
        return self._spans[mode]


def _first_fault(lines: Ints, times: Ints, delays: Floats, sent: Bools, mode: str) -> BadDataError | None:
    wrong_rows = {
        f"the row has a label, but no label time; {_ADVICE[mode]}": sent & np.isnan(delays),
        "the label is a century from its event; are they in one unit?": sent & (abs(delays) > _CENTURY_MS),
        f"labels' times need events from 1970 on; {_OR_NO_TIMES}": times < 0,
    }
    for cause, is_wrong in wrong_rows.items():
        if is_wrong.any():
            return BadDataError(cause, lines[is_wrong.argmax()])
    return None
