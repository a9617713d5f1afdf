"""Warnings about input settings that are valid, and that would still give a wrong model.

One mistake is to read several types of record as one. The other is a label that only ever has one class.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from occfm_worker.settings.input import HEADER, TYPE, EventInput, TopicInput

_SURE_TYPE_NAME = re.compile(r"(event|message|msg|record|ce)(type|name|kind)|typeid")
_LIKELY_TYPE_NAME = re.compile(r"type|kind|event|action|op|operation")
_MAX_TYPES = 30
"""A field with more values than this is not taken for a type."""
_MAX_VALUES_SHOWN = 6


class DataWarning(NamedTuple):
    """What looks wrong in the data, and which setting would mend it."""

    text: str
    advice: str

    def __str__(self) -> str:
        return f"{self.text[0].upper()}{self.text[1:]}: {self.advice}."


class EventTypes:
    """Notices that an input mixes several types of record, from the fields that seem to hold a type."""

    def __init__(self, settings: TopicInput) -> None:
        self._settings = settings
        self._is_events = isinstance(settings, EventInput)
        listed = settings.fields + settings.categorical if isinstance(settings, EventInput) else ()
        self._features = [field.path for field in listed]
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._feature_counts: dict[str, Counter[str]] = defaultdict(Counter)

    def may_tell_type(self, path: str) -> bool:
        """Whether a path seems to hold the record's type, and no setting has dealt with it yet."""
        if path in self._settings.where or path == self._settings.label:
            return False
        parent, _, name = path.rpartition(".")
        if name == TYPE:
            used = [*self._features, *self._settings.id_paths, self._settings.label or ""]
            return not parent or any(each.startswith(f"{parent}.") for each in used)
        name = re.sub(r"[^a-z]", "", name.lower())
        # As a feature, or within another record, a `type` is more likely the ad's or the device's.
        is_likely_place = parent in ("", HEADER) and path not in self._features
        return bool(
            _SURE_TYPE_NAME.fullmatch(name) or (is_likely_place and _LIKELY_TYPE_NAME.fullmatch(name))
        )

    def add(self, path: str, value: str, records: int = 1, features: int = 0) -> None:
        """Count records that have this value at a path, and how many features they have in all."""
        if len(self._counts[path]) <= _MAX_TYPES:
            self._counts[path][value] += records
            self._feature_counts[path][value] += features

    def warnings(self) -> Iterator[DataWarning]:
        """Yield at most one warning, since a topic's paths mostly tell the same thing."""
        mixed = [path for path, counts in self._counts.items() if 1 < len(counts) <= _MAX_TYPES]
        if not mixed:
            return
        path = next((path for path in mixed if path.endswith(TYPE)), mixed[0])
        counts = self._counts[path]
        if self._is_events:
            section = "input.features"
            effect = "all would be scored, and learned from, as one kind of event"
            feature_counts = self._feature_counts[path]
            likeliest = max(counts, key=lambda value: (feature_counts[value], counts[value]))
        else:
            section = "input.labels"
            effect = "all would count as the same kind of label"
            likeliest, _ = counts.most_common()[-1]  # An outcome, such as a purchase, is the rarest type.
        yield DataWarning(
            f"the records seem to be of several types, and {effect} ({path} is {describe_fractions(counts)})",
            f'list the types that are meant in {section}.where, as in {{ "{path}" = ["{likeliest}"] }}',
        )


def one_class(what: str, mode: str, seen: str = "", *, is_positive: bool) -> DataWarning:
    """The warning for an input in which every label, event or example (`what`) is of one class.

    `mode` is `labels.mode`, and `seen` is a remark on the values that were found.
    """
    section = "input.features" if mode == "inline" else "input.labels"
    if not is_positive:
        return DataWarning(
            f"no {what} is positive{seen}, so the model would learn to say no",
            f"list the values that mean yes in {section}.positive, and check {section}.label and where",
        )
    advice = {
        "implicit": f"keep only the positives with {section}.where, or set {section}.label and positive",
        "explicit": 'if only positives are sent, set labels.mode = "implicit"',
        "inline": f"check {section}.label and positive",
    }
    return DataWarning(f"every {what} is positive{seen}, so the model would learn to say yes", advice[mode])


def describe_fractions(counts: Counter[str]) -> str:
    """List the commonest values with how often each occurs, as in `view in 90%, buy in 10%`."""
    commonest = counts.most_common(_MAX_VALUES_SHOWN)
    text = ", ".join(f"{value[:80]} in {count / counts.total():.0%}" for value, count in commonest)
    others = len(counts) - len(commonest)
    return f"{text} and {others:,} others" if others else text
