"""Which fields of an event are features, and how each is read."""

import itertools
from collections import defaultdict
from typing import Any

from occfm.features.id_names import names_id, words
from occfm.features.mapping import INDEX
from occfm.features.values import is_number
from occfm.features.words import is_free_text
from occfm_worker.datafiles.inference.naming import names_row
from occfm_worker.drafting.draft import Draft
from occfm_worker.drafting.event_types import is_debezium
from occfm_worker.drafting.table import Table

SECTION = "input.features"
_POSITION_NAMES = {("position",), ("pos",), ("rank",), ("slot",)}
_RECURRING = frozenset({"user", "customer", "account", "device", "item", "product", "ad", "listing"})
_DEEPEST_POSITION = 1000
_FEWEST_TO_JUDGE = 50
_NEARLY_ALL = 0.98
_SHORTEST_EMBEDDING = 8
_MOST_NAMED = 12


def choose_position(draft: Draft, events: Table) -> None:
    """A field that says where an item was shown, or else its place in the exploded list."""
    named = [
        path
        for path in events.fields
        if words(path) in _POSITION_NAMES
        and all(
            type(value) is int and 0 <= value < _DEEPEST_POSITION for value in events.columns[path].values()
        )
        and (events.is_of_item(path) or words(path) == ("position",))
    ]
    if named:
        draft.decide(
            f"{SECTION}.position", named[0], "Where the item was shown. Requests are scored without it."
        )
    elif events.explode:
        draft.decide(f"{SECTION}.position", INDEX, "Remove this if the list is not in the order shown.")


def choose_propensity(draft: Draft, events: Table) -> None:
    """A field of chances that is named so. As a feature, it would be missing from every request."""
    for path in events.fields:
        values = events.columns[path].values()
        if words(path) == ("propensity",) and all(is_number(value) and 0 <= value <= 1 for value in values):
            draft.decide(f"{SECTION}.propensity", path, "The chance that the item got its position.")
            return


def choose_fields(draft: Draft, events: Table, taken: set[str], leaks: set[str]) -> None:
    """Lists every path that is not `taken`, that is not among the `leaks`, and whose values can repeat."""
    if draft.is_given(f"{SECTION}.fields") or draft.is_given(f"{SECTION}.categorical"):
        return
    paths = [path for path in events.fields if path not in taken]
    if is_debezium(events):
        paths = [path for path in paths if path.startswith("after.")]
    fields: list[Any] = []
    categorical = []
    left_out = defaultdict(list)
    for path in paths:
        values = list(events.columns[path].values())
        if path in leaks:
            left_out["it alone all but gives the label, so it may be written after the outcome"].append(path)
        elif events.times_ms(path) and not names_id(path):
            left_out["it is a time. To use its hour or weekday, list it with `parts`"].append(path)
        elif all(isinstance(value, str) for value in values) and is_free_text(values):
            fields.append({"path": path, "tokens": "words"})
        elif _is_unique(events, path):
            left_out["it differs in every record, so nothing can be learned from it"].append(path)
        elif all(type(value) is int for value in values) and names_id(path):
            categorical.append(path)
        else:
            fields.append(path)
    fields += _products(events, [path for path in fields if isinstance(path, str)])
    if time := draft.get(f"{SECTION}.time"):
        fields.append({"path": time, "parts": ["hour", "weekday"]})

    draft.decide(f"{SECTION}.fields", fields, "Numbers are amounts, and all else is a category.")
    if categorical:
        draft.decide(
            f"{SECTION}.categorical", categorical, "Numbers that are ids. Move any other such field here."
        )
    draft.notes[SECTION] = [note for note in draft.notes[SECTION] if not note.startswith("Left out")]
    for reason, listed in left_out.items():
        more = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
        draft.notes[SECTION].append(f"Left out {', '.join(listed[:_MOST_NAMED])}{more}: {reason}.")


def _is_unique(events: Table, path: str) -> bool:
    """Amounts may all differ too, so a number counts only if it is named like an id or only ever rises."""
    texts = events.texts(path)
    values = list(events.columns[path].values())
    records = len(values) if events.is_of_item(path) else len({id(events.sources[row]) for row in texts})
    if records < _FEWEST_TO_JUDGE or len(set(texts.values())) < _NEARLY_ALL * records:
        return False
    # A user or an item seldom repeats within a sample of a large shop, and still does in the long run.
    if not all(map(is_number, values)):
        return _RECURRING.isdisjoint(word for name in path.split(".") for word in words(name))
    is_row_id = names_row(path) and "." not in path
    return is_row_id or (all(type(value) is int for value in values) and values == sorted(values))


def _products(events: Table, paths: list[str]) -> list[dict[str, Any]]:
    """The dot product of each two embeddings of one length."""
    by_length = defaultdict(list)
    for path in paths:
        vectors = [value for value in events.columns[path].values() if isinstance(value, list) and value]
        lengths = set(map(len, vectors))
        if len(lengths) == 1 and all(isinstance(vector[0], float) for vector in vectors):
            by_length[lengths.pop()].append(path)
    embeddings = (listed for length, listed in by_length.items() if length >= _SHORTEST_EMBEDDING)
    return [{"dot": list(pair)} for listed in embeddings for pair in itertools.combinations(listed, 2)]
