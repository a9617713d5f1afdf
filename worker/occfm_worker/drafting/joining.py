"""Finds the id that joins labels to events, and the list to explode, by trying the fields of both."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from occfm.features.id_names import words
from occfm.features.mapping import INDEX
from occfm_worker.drafting.table import Table
from occfm_worker.settings.input import KEY

_FEWEST_MATCHES = 3
_LEAST_UNIQUE = 0.95
"""Producers repeat a few events."""
_NEARLY_ALL = 0.9
_CLOCK_SKEW_MS = 60_000

Id = tuple[str, ...]
"""The paths of an id's parts."""


class Join(NamedTuple):
    """One way to match labels with events."""

    events: Table
    event_id: Id
    label_id: Id
    matches: int
    """How many events a label of the sample meets, that does not come before them."""

    @property
    def likelihood(self) -> tuple[int, ...]:
        """Among joins with about as many matches, fields beat keys and positions, and like names win."""
        pairs = list(zip(self.event_id, self.label_id, strict=True))
        from_fields = sum(path not in (KEY, INDEX) for pair in pairs for path in pair)
        like_names = sum(len(set(words(ours)) & set(words(theirs))) for ours, theirs in pairs)
        return self.events.explode is not None, from_fields - 2 * len(pairs), like_names, self.matches


def best_join(events: Table, labels: Table, event_id: Id = (), label_id: Id = ()) -> Join | None:
    """The likeliest join, if any has matches. The ids that are given are not tried against others."""
    if event_id and label_id:
        return Join(events, event_id, label_id, _matches(events, event_id, labels, label_id))
    tables = [events]
    if events.explode is None:
        tables += [Table(events.sample, path) for path in events.lists_of_records()]
    joins = [
        join
        for table in tables
        for join in _joins(table, labels)
        if join.matches >= _FEWEST_MATCHES
        and event_id in ((), join.event_id)
        and label_id in ((), join.label_id)
    ]
    most = max((join.matches for join in joins), default=0)
    # A request's id also matches, and would teach that a click on one item is one on them all.
    return max((join for join in joins if join.matches >= _NEARLY_ALL * most), key=_likelihood, default=None)


def unique_ids(events: Table) -> list[str]:
    """The paths whose values differ in every event."""
    return [path for path in _id_paths(events) if _is_unique(events, (path,))]


def _likelihood(join: Join) -> tuple[int, ...]:
    return join.likelihood


def _joins(events: Table, labels: Table) -> Iterator[Join]:
    label_paths = _id_paths(labels)
    for event_id in _candidate_ids(events, label_paths):
        # A field can stand for a part only if most of its values could be that part's.
        choices = [
            [path for path in label_paths if _overlaps(events, part, labels, path)] for part in event_id
        ]
        for label_id in itertools.product(*choices):
            if len(set(label_id)) == len(label_id) and _are_akin(event_id, label_id):
                yield Join(events, event_id, label_id, _matches(events, event_id, labels, label_id))


def _candidate_ids(events: Table, label_paths: list[str]) -> list[Id]:
    """Single fields, or else pairs: a list's own id with one of its items, or two names that labels share."""
    singles: list[Id] = [(path,) for path in unique_ids(events)]
    paths = _id_paths(events)
    if events.explode:
        of_lists = unique_ids(Table(events.sample))
        pairs = list(itertools.product(of_lists, filter(events.is_of_item, paths)))
        singles = [each for each in singles if events.is_of_item(each[0])]
    else:
        label_names = {words(path) for path in label_paths}
        shared = [path for path in paths if words(path) in label_names and (path,) not in singles]
        pairs = list(itertools.combinations(shared, 2))
    return singles + [pair for pair in pairs if (pair[1],) not in singles and _is_unique(events, pair)]


def _are_akin(event_id: Id, label_id: Id) -> bool:
    """Small numbers match by chance, so the second part of a pair needs a like name on both sides."""
    if len(event_id) == 1:
        return True
    ours = {"position", "rank", "slot", "index"} if event_id[1] == INDEX else set(event_id[1].split("."))
    return bool({word for name in ours for word in words(name)} & set(words(label_id[1])))


def _id_paths(table: Table) -> list[str]:
    def may_be_id(path: str) -> bool:
        values = table.columns[path].values()
        is_plain = all(
            isinstance(value, str | int | bytes) and not isinstance(value, bool) for value in values
        )
        is_time = bool(table.times_ms(path)) and "id" not in words(path) and path != KEY
        return (is_plain or (len(table.texts(path)) == len(values) and "id" in words(path))) and not is_time

    return [path for path in (*table.fields, KEY, INDEX) if path in table.columns and may_be_id(path)]


def _ids(table: Table, paths: Sequence[str]) -> dict[int, tuple[str, ...]]:
    columns = [table.texts(path) for path in paths]
    rows = (row for row in columns[0] if all(row in column for column in columns))
    return {row: tuple(column[row] for column in columns) for row in rows}


def _is_unique(table: Table, paths: Sequence[str]) -> bool:
    return len(set(_ids(table, paths).values())) >= _LEAST_UNIQUE * len(table)


def _overlaps(events: Table, event_path: str, labels: Table, label_path: str) -> bool:
    return not set(events.texts(event_path).values()).isdisjoint(labels.texts(label_path).values())


def _matches(events: Table, event_id: Id, labels: Table, label_id: Id) -> int:
    event_times = {each: events.timestamps_ms[row] for row, each in _ids(events, event_id).items()}
    met = Counter(
        each
        for row, each in _ids(labels, label_id).items()
        if each in event_times and labels.timestamps_ms[row] >= event_times[each] - _CLOCK_SKEW_MS
    )
    return len(met)
