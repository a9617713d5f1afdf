"""Which of a topic's records are the events, and which are the labels."""

import itertools
import re
from statistics import median

from occfm.features.id_names import words
from occfm_worker.datafiles.inference.naming import names_outcome
from occfm_worker.drafting.draft import Draft, OpenChoice
from occfm_worker.drafting.joining import best_join
from occfm_worker.drafting.table import Table
from occfm_worker.settings.input import TYPE

_TYPE_NAME = re.compile(r"((event|action) )?(kind|type)|(event|action)( name)?|op|verb|interaction|activity")
_MOST_TYPES = 30
_MOST_ANSWERS = 6
_EVENTS, _LABELS = "input.features.where", "input.labels.where"

Where = dict[str, list[str]]


def is_debezium(table: Table) -> bool:
    """Whether the records are Debezium's envelopes of a table's changes."""
    return {"op", "source.ts_ms"} <= table.columns.keys()


def choose_events(draft: Draft, events: Table) -> None:
    """Decides `where` for a features topic, as far as that topic alone can tell."""
    if is_debezium(events):
        draft.decide(
            _EVENTS, {"op": ["c"]}, "Each new row is an event. A snapshot's rows are not as they began."
        )


def choose_types(draft: Draft, events: Table, labels: Table, *, is_one_topic: bool) -> None:
    """Decides `where` for both roles. The tables have only the records that given conditions keep."""
    if is_debezium(labels) and is_one_topic and not draft.is_given(_LABELS):
        raise OpenChoice(
            "Which change of a row is the outcome?", *((_LABELS, each) for each in _changes(labels))
        )
    if is_debezium(labels):
        draft.decide(_LABELS, {"op": ["c"]}, "Each new row is a label.")
        return
    event_types = [{}] if draft.get(_EVENTS) else _types(events, by_fields=is_one_topic)
    label_types = [{}] if draft.get(_LABELS) else _types(labels, by_fields=True)
    if event_types == label_types == [{}]:
        if is_one_topic and not (draft.get(_EVENTS) and draft.get(_LABELS)):
            question = "Both roles have one topic, and no field tells its events from its labels."
            raise OpenChoice(question, (_LABELS if draft.get(_EVENTS) else _EVENTS, {"PATH": ["VALUE"]}))
        return

    pairs = [
        (ours, theirs)
        for ours, theirs in itertools.product(event_types, label_types)
        if not is_one_topic or ours != theirs
        if _follows(events.where(ours), labels.where(theirs))
    ]
    # Where a view leads to a click and that to a purchase, the events are those that follow nothing.
    pairs = [(ours, theirs) for ours, theirs in pairs if not ours or all(ours != other for _, other in pairs)]
    for side, (key, question) in enumerate([(_EVENTS, "are the events"), (_LABELS, "are the labels")]):
        choices = list({repr(pair[side]): pair[side] for pair in pairs}.values())
        outcomes = [choice for choice in choices if key == _LABELS and _is_outcome(choice)]
        if len(outcomes or choices) > 1:
            raise OpenChoice(f"Which records {question}?", *((key, each) for each in outcomes or choices))
        for choice in filter(None, outcomes or choices):
            draft.decide(key, choice, "The topic's other records are skipped.")


def _types(table: Table, *, by_fields: bool) -> list[Where]:
    """A condition for each type of record, or one that keeps all."""
    paths = [path for path in table.columns if path.endswith(TYPE)]
    if by_fields:
        paths += [path for path in table.fields if _TYPE_NAME.fullmatch(" ".join(words(path)))]
    for path in paths:
        counts = table.counts(path)
        if 1 < len(counts) <= _MOST_TYPES and counts.total() == len(table):
            return [{path: [value]} for value, _ in counts.most_common()]
    return [{}]


def _is_outcome(where: Where) -> bool:
    return any(names_outcome(value) for values in where.values() for value in values)


def _follows(events: Table, labels: Table) -> bool:
    """Whether the labels have the events' ids, and come after them."""
    join = best_join(events, labels) if len(events) and len(labels) else None
    if join is None:
        return False
    ours, theirs = join.events.texts(join.event_id[0]), labels.texts(join.label_id[0])
    event_times = {text: join.events.timestamps_ms[row] for row, text in ours.items()}
    delays = [
        labels.timestamps_ms[row] - event_times[text] for row, text in theirs.items() if text in event_times
    ]
    return median(delays) >= 0


def _changes(table: Table) -> list[Where]:
    """A condition for each value that updates give to a column, and that no new row has."""
    updates, inserts = table.where({"op": ["u"]}), table.where({"op": ["c"]})
    found: list[Where] = []
    for path in updates.fields:
        new_values = updates.counts(path).keys() - inserts.counts(path).keys()
        if path.startswith("after.") and len(updates.counts(path)) <= _MOST_TYPES:
            found += [{"op": ["u"], path: [value]} for value in sorted(new_values)]
    return found[:_MOST_ANSWERS] or [{"op": ["u"], "after.COLUMN": ["VALUE"]}]
