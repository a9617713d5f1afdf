"""When a file's events happened and its labels came, and so the order in which they are replayed."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm_worker.datafiles.delay import TimeSpan
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.inference.order import OrderSurvey, RowOrder
from occfm_worker.datafiles.inference.roles import ColumnRole, Roles
from occfm_worker.datafiles.inference.times import TimeCoding, find_label_time_coding, find_time_coding
from occfm_worker.datafiles.label_times import LabelTimeSurvey
from occfm_worker.datafiles.lists import ListStarts, ListSurvey, list_names
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.parts import Parts
from occfm_worker.datafiles.row_groups import RowGroup
from occfm_worker.errors import UsageError
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.section import millis, rough_duration

_DAY_MS = 86_400_000


class Timeline:
    """Reads the times of a file's events and labels, in milliseconds, and says how to replay them.

    If it `needs_survey`, the `order` and all that concerns the labels' times are known only after `survey`.
    """

    def __init__(self, first: RowGroup, parts: Parts, roles: Roles, options: DataOptions) -> None:
        self._title = parts.title
        self._roles = roles
        self._options = options
        self._insists_on_times = options.order == "time" or options.label_time is not None
        self._keeps_order = options.order == "file" and options.label_time is None
        self._label_times = LabelTimeSurvey(parts.explained)
        self._label_times_are_days = False
        self.order = RowOrder(by_time=False)
        self.lists: ListStarts | None = None
        """Only if rows have to be moved, since each list must then move as a whole."""
        self.codings: dict[ColumnRole, TimeCoding] = {}
        """Of the events' times, and of the labels' if those are followed."""

        time = roles.column(ColumnRole.TIME)
        if time is not None:
            coding = find_time_coding(first.columns[time], options.time_format, roles.decimal(time))
            self.codings[ColumnRole.TIME] = coding
        elif self._insists_on_times:
            flag = "--order time" if options.label_time is None else "--label-time"
            raise BadDataError(f"{flag} needs a column of times for the events; name it with --time")
        may_follow_label_times = time is not None and options.label_delay is None
        self._seeks_label_times = may_follow_label_times and roles.may_have_label_times(first)
        self.needs_survey = self._seeks_label_times or not self._keeps_order or options.group is not None

    def survey(self, groups: Iterable[RowGroup], labels_of: Callable[[RowGroup], Floats]) -> None:
        """Reads the times and the labels of all the file's rows, and chooses their order."""
        survey = OrderSurvey()
        lists = ListSurvey()
        rows = timed_rows = 0
        for group, times, known in self.timed(groups):
            labels = labels_of(group)
            survey.add(times, labels)
            names = list_names(group, self._roles.column(ColumnRole.GROUP), rows + 1)
            if names is not None:
                lists.add(names, times)
            rows += len(times)
            timed_rows += known
            if self._seeks_label_times:
                self._find_label_times(group)
                self._label_times.add(group.lines, times, labels, self.label_times(group, times))

        if self._keeps_order:
            self.order = RowOrder(by_time=self.has_label_times and survey.is_in_time_order)
        else:
            # A column that most rows lack is no clock, but the date of something that happened to the others.
            by_time = self.has_label_times or self._insists_on_times or 2 * timed_rows > rows
            self.order = survey.order(by_time=by_time)
        starts = lists.starts()
        if starts is not None and (starts.are_scattered or self.order.needs_sort):
            self.lists = starts
            self.order = self.order._replace(gathers_lists=starts.are_scattered)

    def timed(self, groups: Iterable[RowGroup]) -> Iterator[tuple[RowGroup, Ints, int]]:
        """Each row group with its rows' times, and how many of the rows have a time of their own.

        A row with no time, or with one that stands for "never", takes that of the row before it.
        """
        last_time = 0
        for group in groups:
            times = self._read(group, ColumnRole.TIME)
            if self._insists_on_times:
                name = quoted(self._roles.column(ColumnRole.TIME) or "")
                group.refuse(np.isnan(times), f"column {name} has no time to sort by")
            is_known = np.isfinite(times)
            if not is_known.all():
                last_known = np.maximum.accumulate(np.where(is_known, np.arange(len(times)), -1))
                # The rows before a file's first time take that one.
                leading_time = last_time or times[is_known][:1].sum()
                times = np.where(last_known < 0, leading_time, times[last_known])
            yield group, times.astype(np.int64), int(np.count_nonzero(is_known))
            last_time = int(times[-1])

    @property
    def has_label_times(self) -> bool:
        """Whether the rows say when their labels came, and no flag overrides that."""
        return ColumnRole.LABEL_TIME in self.codings

    @property
    def negatives_lack_times(self) -> bool:
        """Whether the file has label times, but hardly any for labels below a half."""
        return self.has_label_times and self._label_times.negatives_lack_times

    def label_times(self, group: RowGroup, times: Ints) -> Floats:
        """Each row's label time, given its event's: NaN if it has none, and infinity for "never"."""
        label_times = self._read(group, ColumnRole.LABEL_TIME)
        # Logs write 0 or -1 where nothing happened.
        label_times = np.where((label_times <= 0) & (label_times < times), np.nan, label_times)
        if self._label_times_are_days:
            # All that a date says is that the label had come by the end of that day.
            label_times = np.floor(label_times / _DAY_MS) * _DAY_MS + _DAY_MS - 1
        return label_times

    def label_delay(self, default: int) -> int | None:
        """How many events late each label is to come, or None for the file's own times.

        Raises `UsageError` if the file has such times, and they cannot be followed.
        """
        if self._options.label_delay is not None:
            return self._options.label_delay
        name = self._roles.column(ColumnRole.LABEL_TIME)
        if name is None:
            return default
        if self.order.by_time:
            return None
        if ColumnRole.TIME in self.codings:
            need = "rows in order of time; leave out --order file"
        else:
            need = "a column of times for the events; name it with --time"
        raise UsageError(
            f"{self._title}: the labels' times in {quoted(name)} need {need}, "
            "or go without them by --label-delay"
        )

    def span(self, mode: str) -> TimeSpan:
        """The span of the file's times. Raises `UsageError` if a label that `mode` sends has none."""
        span = self._label_times.span(mode)
        moved_ms = self.lists.longest_ms if self.lists else 0
        return span._replace(longest_delay_ms=span.longest_delay_ms + moved_ms)

    def describe_label_times(self, labels: LabelSettings) -> str:
        """A sentence on how the file's label times are followed under these settings."""
        name = quoted(self._roles.column(ColumnRole.LABEL_TIME) or "")
        if labels.mode != "implicit":
            return f"Each label comes at its time in {name}. --label-delay 0 gives it with its event."
        window = rough_duration(millis(labels.least_window))
        return (
            f"Positives come at their times in {name}, and any other row is a negative after {window} "
            "(labels.mode = implicit, and labels.window)."
        )

    def _find_label_times(self, group: RowGroup) -> None:
        """Finds how the labels' times are spelt, in the first group that has their column."""
        self._roles.look_for_label_time(group)
        name = self._roles.column(ColumnRole.LABEL_TIME)
        if name is None or self.has_label_times:
            return
        coding = find_label_time_coding(
            group.columns[name], self.codings[ColumnRole.TIME], self._options.time_format
        )
        self.codings[ColumnRole.LABEL_TIME] = coding
        events_are_days = _are_days(self._read(group, ColumnRole.TIME))
        self._label_times_are_days = (
            _are_days(self._read(group, ColumnRole.LABEL_TIME)) and not events_are_days
        )

    def _read(self, group: RowGroup, role: ColumnRole) -> Floats:
        column = group.columns.get(self._roles.column(role) or "")
        if column is None:
            return np.full(len(group.lines), np.nan)
        return column.by_row(self.codings[role].read(column), len(group.lines))


def _are_days(times: Floats) -> bool:
    """Whether there are times, and none has a time of day."""
    known = times[np.isfinite(times) & (times > 0)]
    return bool(len(known)) and not np.any(known % _DAY_MS)
