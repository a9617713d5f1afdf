"""Which column is the events' time, and which the labels', when no flag says."""

import numpy as np

from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.inference.label_column import Profiles
from occfm_worker.datafiles.inference.naming import (
    CERTAIN_LABEL_TIME,
    CERTAIN_TIME,
    best_named,
    label_time_rank,
    names_attribute_date,
    time_rank,
    timed_thing,
)
from occfm_worker.datafiles.inference.profile import ColumnProfile, Kind
from occfm_worker.datafiles.inference.times import (
    find_label_time_coding,
    find_time_coding,
    like_dates,
    run_one_way,
)
from occfm_worker.datafiles.row_groups import Column, RowGroup


def event_time(profiles: Profiles, label: str, *, is_needed: bool) -> str | None:
    """The column that says when each event happened. With `is_needed`, something shows that there is one.

    Rows are sorted by it, so a column that may well be something else is chosen only if it is in order.
    """
    free = {
        name: each for name, each in profiles.items() if label_time_rank(name, label) != CERTAIN_LABEL_TIME
    }
    dates = [name for name, profile in free.items() if _holds_dates(name, profile)]
    numbers = [name for name, profile in free.items() if profile.numeric and time_rank(name) is not None]
    # Numbers that are merely in order may be the time of day beside a `date`, so they come second.
    counters = [name for name in numbers if run_one_way(free[name].values)]
    if usual := best_named(dates, time_rank) or best_named(counters, time_rank):
        return usual[0]

    def doubts(name: str) -> tuple[bool, bool, bool]:
        is_of_outcome = label_time_rank(name, label) is not None
        return names_attribute_date(name), _has_gaps(free[name].column), is_of_outcome

    for name in sorted(dates, key=doubts):
        is_attribute, has_gaps, is_of_outcome = doubts(name)
        if has_gaps and is_of_outcome:
            continue
        if is_needed or not is_attribute or _is_in_order(free[name].column):
            return name
    # A column called `time` may as well hold durations.
    return next(iter(best_named(numbers, time_rank)), None) if is_needed else None


def follows_events(name: str, time: str, group: RowGroup, time_format: str | None) -> bool:
    """Whether the column `name` holds times that are mostly not before the events', as labels' times are."""
    size = len(group.lines)
    events, labels = group.columns[time], group.columns[name]
    try:
        coding = find_time_coding(events, time_format, None)
        times = events.by_row(coding.read(events), size)
        label_times = labels.by_row(find_label_time_coding(labels, coding, time_format).read(labels), size)
    except BadDataError:
        return False
    delays = (label_times - times)[label_times > 0]
    return bool(np.sum(delays >= 0) >= np.sum(delays < 0))


def _holds_dates(name: str, profile: ColumnProfile) -> bool:
    if profile.kind == Kind.DATE:
        return True
    if not profile.numeric:
        return False
    if time_rank(name) is None:
        return timed_thing(name) is not None and profile.like_unix_times
    return time_rank(name) == CERTAIN_TIME or like_dates(name, profile.values)


def _has_gaps(column: Column) -> bool:
    return not column.cells.filled().all()


def _is_in_order(column: Column) -> bool:
    try:
        times = find_time_coding(column, None, None).read(column)
    except BadDataError:
        return False
    return run_one_way(times[np.isfinite(times)])
