"""Which field is the label, what it means, and which is each record's time."""

from statistics import median

from occfm.features.timestamps import UNITS, unit_of
from occfm.features.values import is_number
from occfm_worker.datafiles.inference.labels import LABEL_PAIRS, LABEL_WORDS
from occfm_worker.datafiles.inference.naming import (
    best_named,
    label_rank,
    names_attribute_date,
    time_rank,
    timed_thing,
)
from occfm_worker.drafting.draft import Draft, OpenChoice
from occfm_worker.drafting.event_types import is_debezium
from occfm_worker.drafting.table import Table

_NEAR_MS = 86_400_000
_MOST_ANSWERS = 6


def choose_time(draft: Draft, section: str, table: Table) -> None:
    """The time that is nearest to Kafka's own or, on a topic that was filled later, the one named so."""
    times = [path for path in table.fields if table.times_ms(path) and not names_attribute_date(path)]
    times = [path for path in times if 2 * len(table.times_ms(path)) > len(table)]

    def distance_ms(path: str) -> float:
        return median(abs(time - table.timestamps_ms[row]) for row, time in table.times_ms(path).items())

    near = sorted((path for path in times if distance_ms(path) < _NEAR_MS), key=distance_ms)
    named = best_named(times, time_rank) or [path for path in times if timed_thing(path) is not None]
    choices = ["source.ts_ms"] if is_debezium(table) else near[:1] or named
    if len(choices) == 1:
        draft.decide(f"{section}.time", choices[0])
    elif not draft.is_given(f"{section}.time"):
        draft.notes[section].append("No field is surely the record's time, so Kafka's timestamp is used.")

    path = draft.get(f"{section}.time")
    if path in table.columns and table.times_ms(path):
        row, value = next(iter(table.columns[path].items()))
        if is_number(value) and not unit_of(value):
            in_ns = table.times_ms(path)[row] * UNITS["ms"]
            unit = min(("s", "ms", "us", "ns"), key=lambda each: abs(float(value) * UNITS[each] - in_ns))
            if unit != "ms":
                draft.decide(f"{section}.time_unit", unit)


def choose_label(draft: Draft, section: str, table: Table, taken: set[str]) -> None:
    """Decides the label's path, the task and the mode. `taken` are the paths that have other roles."""
    is_inline = section == "input.features"
    if draft.get("labels.mode") == "implicit":
        return
    path = draft.get(f"{section}.label") or _label_path(section, table, taken, is_inline)
    if path is None:
        reason = "Each label is a positive. An event that gets none within its window is a negative."
        draft.decide("labels.mode", "implicit", reason)
        return
    draft.decide(f"{section}.label", path)
    choose_mode(draft, section, path, table)


def choose_mode(draft: Draft, section: str, path: str, table: Table) -> None:
    """Decides the mode and the task, from the values of the label at this path."""
    values = set(table.counts(path))
    if section == "input.features":
        draft.decide("labels.mode", "inline", "Each event carries its own label.")
    elif values and values <= {"1", "true"}:
        draft.decide("labels.mode", "implicit", "Every label in the sample is a positive.")
    if not draft.get(f"{section}.positive") and not draft.is_given("task"):
        _choose_meaning(draft, section, path, table)


def _label_path(section: str, table: Table, taken: set[str], is_inline: bool) -> str | None:
    free = [
        path for path in table.fields if path not in taken and table.texts(path) and not table.times_ms(path)
    ]
    if is_debezium(table) and not is_inline:
        return None
    named = best_named(free, label_rank)
    flags = [path for path in free if set(table.counts(path)) in ({"true", "false"}, {"0", "1"})]
    if len(named) == 1:
        return named[0]
    if not (named or flags or is_inline):
        return None
    answers = [(f"{section}.label", path) for path in (named or flags or free)[:_MOST_ANSWERS]]
    if not (named or is_inline):
        answers.append(("labels.mode", "implicit"))
    remark = " With no --labels, each event must carry it." if is_inline else ""
    raise OpenChoice(f"Which field is the label?{remark}", *answers)


def _choose_meaning(draft: Draft, section: str, path: str, table: Table) -> None:
    values = list(table.columns.get(path, {}).values())
    if all(is_number(value) or isinstance(value, bool) for value in values):
        numbers = {float(value) for value in values}
        if all(0 <= number <= 1 for number in numbers):
            return
        if pair := next((pair for pair in LABEL_PAIRS if numbers == set(pair)), None):
            draft.decide(f"{section}.positive", [f"{pair[1]:g}"])
        else:
            draft.decide("task", "regression", f"The labels run from {min(numbers):g} to {max(numbers):g}.")
        return
    texts = [text for text, _ in table.counts(path).most_common()]
    meanings = {text: LABEL_WORDS.get(text.lower(), text) for text in texts}
    if set(meanings.values()) <= {"0", "1"}:
        draft.decide(f"{section}.positive", [text for text in texts if meanings[text] == "1"] or ["1"])
        return
    answers = [(f"{section}.positive", [text]) for text in texts[:_MOST_ANSWERS]]
    raise OpenChoice(f"Which values of {path} are positives?", *answers)
