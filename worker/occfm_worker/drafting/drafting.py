"""Drafts the settings for a pair of topics, one decision after another."""

import re

from occfm_worker.codecs.mapping import OWN_EVENT, OWN_LABEL
from occfm_worker.drafting import event_types, fields, outcomes
from occfm_worker.drafting.draft import Draft, OpenChoice
from occfm_worker.drafting.joining import Id, best_join, unique_ids
from occfm_worker.drafting.sampling import parsed, sample_events, sample_labels
from occfm_worker.drafting.table import Table
from occfm_worker.drafting.trial import leaking_fields
from occfm_worker.errors import UsageError
from occfm_worker.settings.input import KEY, TYPE, TopicInput
from occfm_worker.settings.sources import validate

_EVENTS, _LABELS = "input.features", "input.labels"
_OWN_MAPS = ("numeric", "categorical", "tags", "indices")
_MOST_NAMED = 15


def draft_settings(draft: Draft, features_topic: str, labels_topic: str | None) -> None:
    """Completes the draft. Raises `OpenChoice` where the records do not settle a setting."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", labels_topic or features_topic)[:100]
    draft.decide("application", f"{name}-model", "It names the worker's own topics, groups and checkpoints.")
    draft.decide("kafka.create_topics", True, "The worker makes its own topics, such as that of predictions.")
    draft.decide("topics.features", features_topic)
    if labels_topic:
        draft.decide("topics.labels", labels_topic)

    connection = draft.settings("kafka", "application")
    event_messages = sample_events(connection, features_topic)
    events = Table(parsed(draft, "features", features_topic, event_messages))
    event_types.choose_events(draft, events)
    label_messages = []
    if labels_topic:
        label_messages = sample_labels(connection, labels_topic, event_messages)
        labels = Table(parsed(draft, "labels", labels_topic, label_messages))
        is_one_topic = features_topic == labels_topic
        event_types.choose_types(
            draft, _kept(draft, _EVENTS, events), _kept(draft, _LABELS, labels), is_one_topic=is_one_topic
        )
        events = _choose_join(draft, _kept(draft, _EVENTS, events), _kept(draft, _LABELS, labels))
    else:
        events = _choose_inline(draft, _kept(draft, _EVENTS, events))

    if _is_own(events):
        leaks = leaking_fields(draft.settings(), event_messages, label_messages)
    else:
        outcomes.choose_time(draft, _EVENTS, events)
        fields.choose_position(draft, events)
        if draft.get(f"{_EVENTS}.position"):
            fields.choose_propensity(draft, events)
        fields.choose_fields(draft, events, _taken(draft, _EVENTS), leaks=set())
        leaks = leaking_fields(draft.settings(), event_messages, label_messages)
        fields.choose_fields(draft, events, _taken(draft, _EVENTS), leaks)
        if not draft.is_given(f"{_EVENTS}.fields"):
            leaks -= set(events.fields)
    if leaks:
        draft.decide(
            "model.ignore", sorted(leaks), "Each alone all but gives the label, as a later fact would."
        )
    draft.settings()


def _choose_join(draft: Draft, events: Table, labels: Table) -> Table:
    """Decides both ids and all about the labels. Returns the events, exploded if they are to be."""
    join = best_join(events, labels, _given_id(draft, _EVENTS), _given_id(draft, _LABELS))
    if join is None:
        raise OpenChoice(
            f"No field of the labels ({_listed(labels)}) has the values of a field that is unique to each "
            f"event ({_listed(events)}). Give both ids.",
            (f"{_LABELS}.id" if _given_id(draft, _EVENTS) else f"{_EVENTS}.id", "PATH"),
        )
    events = join.events
    if events.explode:
        draft.decide(f"{_EVENTS}.explode", events.explode, "Each item of this list is an event.")
    for path in events.lists_of_records():
        draft.notes[_EVENTS].append(f"If each item of {path} is an event of its own, set `explode`.")
    if not _is_own(events):
        reason = f"By this id, {join.matches:,} of {len(events):,} recent events meet a label."
        draft.decide(f"{_EVENTS}.id", _as_setting(join.event_id), reason)
    if _is_own(labels) and join.label_id == ("event_id",):
        _choose_own_label(draft, _LABELS, labels)
    else:
        draft.decide(f"{_LABELS}.id", _as_setting(join.label_id))
        outcomes.choose_time(draft, _LABELS, labels)
        outcomes.choose_label(draft, _LABELS, labels, _taken(draft, _LABELS) | set(join.label_id))
    return events


def _choose_inline(draft: Draft, events: Table) -> Table:
    if _is_own(events):
        _choose_own_label(draft, _EVENTS, events)
        return events
    ids = unique_ids(events)
    if not ids and KEY not in events.columns and not _given_id(draft, _EVENTS):
        raise OpenChoice("Each prediction needs an id, and no field is unique.", (f"{_EVENTS}.id", "PATH"))
    draft.decide(f"{_EVENTS}.id", ids[0] if ids else KEY)
    outcomes.choose_label(draft, _EVENTS, events, _taken(draft, _EVENTS))
    return events


def _choose_own_label(draft: Draft, section: str, table: Table) -> None:
    """Our own schemas need no paths."""
    if "label" not in table.columns:
        raise UsageError("the records carry no label: name the topic of the labels with --labels")
    outcomes.choose_mode(draft, section, "label", table)


def _is_own(table: Table) -> bool:
    """Whether the records are in one of our own schemas, or are JSON with its fields."""
    names = set(table.counts(TYPE))
    if names & {OWN_EVENT, OWN_LABEL}:
        return len(names) == 1
    heads = {path.partition(".")[0] for path in table.fields}
    own_heads = {"event_id", "event_time", "label_time", "label", "weight", "incumbent", "values", *_OWN_MAPS}
    return "event_id" in heads and heads <= own_heads


def _kept(draft: Draft, section: str, table: Table) -> Table:
    """The records that the draft's `where` keeps, exploded if it says so."""
    where = validate(TopicInput, {"where": draft.get(f"{section}.where", {})}).where
    kept = Table(table.where(where).sample, draft.get(f"{section}.explode"))
    if not len(kept):
        raise UsageError(
            f"{section}.where and explode leave none of the {len(table):,} records of the sample"
        )
    return kept


def _given_id(draft: Draft, section: str) -> Id:
    given = draft.get(f"{section}.id", ())
    return (given,) if isinstance(given, str) else tuple(given)


def _taken(draft: Draft, section: str) -> set[str]:
    """The paths that have a role. One of an id's several parts, such as the ad's, is still a feature."""
    names = ("time", "label", "weight", "position", "group", "propensity", "incumbent")
    roles = (draft.get(f"{section}.{name}") for name in names)
    ids = _given_id(draft, section)
    where = validate(TopicInput, {"where": draft.get(f"{section}.where", {})}).where
    return {*filter(None, roles), *where, *(ids if len(ids) == 1 else ())}


def _as_setting(paths: Id) -> str | list[str]:
    return paths[0] if len(paths) == 1 else list(paths)


def _listed(table: Table) -> str:
    return ", ".join(table.fields[:_MOST_NAMED])
