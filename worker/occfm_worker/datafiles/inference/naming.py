"""What the name of a column says about it."""

import re
from collections.abc import Callable

from occfm.features.id_names import words

_OUTCOMES = """click clicked clicks clk convert converted conversion purchase purchased bought sold attributed
    churn churned attrition exited fraud fraudulent spam survived cancel canceled cancelled cancellation
    defaulted subscribed installed outcome"""
"""Each is a yes or no that people predict."""
_NEUTRAL_LABELS = "y class"
# Each group outranks those after it: `label` is the label even if there is also a `rating`.
_LABELS = (
    "label labels target label_value target_value",
    f"{_NEUTRAL_LABELS} {_OUTCOMES} rating response",
    "default result ratings stars liked",
)
CERTAIN_LABEL, USUAL_LABEL, POSSIBLE_LABEL = range(3)
_PREFIXES = frozenset({"is", "has", "was", "did", "will", "event"})
_SUFFIXES = frozenset({"flag", "ind", "indicator", "yn", "status", "bool", "binary"})
"""Words around a label's name that leave its meaning alone, as in `is_fraud` or `Churn Flag`."""
_REMARK = re.compile(r"\s*[(\[].*[)\]]$")
_TIMES = (
    "timestamp event_time event_timestamp time_ms timestamp_ms event_time_ms unix_time unix_timestamp",
    "time ts datetime date_time created_at epoch",
    "date",
)
CERTAIN_TIME = 0
"""The rank of the names that need no support from a column's values."""
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "dt", "at", "on"})
_TIME_UNITS = frozenset({"s", "ms", "us", "ns", "utc", "unix", "epoch"})
_ATTRIBUTE_WORDS = frozenset(
    """birth birthday birthdate dob born signup registered registration join joined release released expiry
    expires expiration due first last previous prev since""".split()  # noqa: SIM905
)
_LABEL_TIMES = ("label labeled labelled label_received label_available",)
_OTHER_WORDS_FOR_LABEL = ("outcome", "feedback")
CERTAIN_LABEL_TIME, OWN_OUTCOME_TIME, ANY_OUTCOME_TIME = range(3)
_STEM_LETTERS = 5
"""So many first letters are the same in `converted` and `conversion`, or in `cancel` and `cancelled`."""
_WEIGHTS = ("sample_weight",)
_ROW_IDS = (
    """id event_id row row_id row_no row_num row_number line_number s_no sr_no serial_no index idx uuid
    request_id impression_id unnamed_0 index_level_0""",
)


def _rank(name: str, groups: tuple[str, ...]) -> int | None:
    # Joined, since `isClick` in capitals shows no boundary between its words.
    joined = "".join(words(name))
    return next((rank for rank, group in enumerate(groups) if joined in group.replace("_", "").split()), None)


def _subject(name: str) -> str:
    """What a label's name is about: `fraud` for `is_fraud`, `ISFRAUD`, `fraud_label` or `Fraud (Y/N)`."""
    kept = list(words(_REMARK.sub("", name)))
    if len(kept) > 1 and kept[0] in _PREFIXES:
        del kept[0]
    if len(kept) > 1 and kept[-1] in _SUFFIXES:
        del kept[-1]
    subject = "_".join(kept)
    # In `record_label` or `sales_target`, the last word is no suffix.
    outcome = re.sub(r"^is|_(label|target)$", "", subject)
    return outcome if _rank(outcome, _LABELS) is not None else subject


def label_rank(name: str) -> int | None:
    """How surely the name is a label's, with 0 the surest. None if it is not."""
    rank = _rank(_subject(name), _LABELS)
    if rank is None and words(name)[-1:] in (("label",), ("target",)):
        return POSSIBLE_LABEL
    return rank


def time_rank(name: str) -> int | None:
    """How surely the name is that of the events' time, with 0 the surest. None if it is not."""
    return _rank(name, _TIMES)


def best_named(names: list[str], rank_of: Callable[[str], int | None]) -> list[str]:
    """The names with the surest rank, among the least deeply nested that have a rank."""
    ranks = {name: (name.count("."), rank) for name in names if (rank := rank_of(name)) is not None}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def names_outcome(name: str) -> bool:
    """Whether the name is that of a yes or no that people predict, such as `bought`."""
    return _rank(_subject(name), (_OUTCOMES,)) is not None


def names_opposite(name: str, label: str) -> bool:
    """Whether the name is the negation of the label's, as `nonclk` is of `clk`."""
    subject = "".join(words(_subject(label)))
    return "".join(words(_subject(name))) in (f"no{subject}", f"non{subject}", f"not{subject}")


def timed_thing(name: str) -> str | None:
    """What a name such as `order_date` or `created_at_ms` gives the time of. None for any other name."""
    kept = list(words(name))
    if kept and kept[-1] in _TIME_UNITS:
        del kept[-1]
    if len(kept) < 2 or kept[-1] not in _TIME_WORDS:
        return None
    return "_".join(kept[:-1])


def names_attribute_date(name: str) -> bool:
    """Whether the name is that of a date which describes a user or an item, such as `date_of_birth`."""
    return not _ATTRIBUTE_WORDS.isdisjoint(words(name))


def label_time_rank(name: str, label: str) -> int | None:
    """How surely the name is that of the time at which the column `label` became known, with 0 the surest.

    `label_time` is that beside any label, and `churn_date` beside `churned`. A name such as `converted_at`
    may also be, beside a label whose own name does not say what happened.
    """
    thing = timed_thing(name) or name.casefold().removesuffix("stamp").removesuffix("time")
    if thing == name.casefold():
        return None
    if _rank(thing, _LABEL_TIMES) is not None:
        return CERTAIN_LABEL_TIME
    subject = _subject(label)
    if thing in _OTHER_WORDS_FOR_LABEL or _stems(thing) == _stems(subject):
        return OWN_OUTCOME_TIME
    is_neutral = label_rank(label) == CERTAIN_LABEL or subject in _NEUTRAL_LABELS.split()
    return ANY_OUTCOME_TIME if is_neutral and names_outcome(thing) else None


def _stems(name: str) -> list[str]:
    return [word[:_STEM_LETTERS] for word in words(name)]


def names_weight(name: str) -> bool:
    """Whether the name is that of a sample weight. A plain `weight` is more often a feature."""
    return _rank(name, _WEIGHTS) is not None


def names_row(name: str) -> bool:
    """Whether the name may be that of a row's own id, such as `event_id` or `index`."""
    return _rank(name, _ROW_IDS) is not None
