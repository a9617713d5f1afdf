"""Which column is the label, when no flag says. Where two readings are plausible, the user must choose."""

from collections.abc import Mapping

from occfm.features.id_names import words
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.inference.naming import (
    CERTAIN_LABEL,
    POSSIBLE_LABEL,
    USUAL_LABEL,
    best_named,
    label_rank,
    names_outcome,
)
from occfm_worker.datafiles.inference.profile import ColumnProfile, Kind

Profiles = Mapping[str, ColumnProfile]
"""The columns that have no role yet, by name, in the file's order."""

_RATINGS_COLUMNS = ("user", "item", "rating", "timestamp")


def named_label(profiles: Profiles) -> str:
    """The column whose name makes it the label, unless another is as likely."""
    best = best_named(list(profiles), lambda name: _rank_in_place(name, profiles))
    if not best:
        raise BadDataError(f"name the label's column with --label: one of {listed(list(profiles), 40)}")
    if label_rank(best[0]) != CERTAIN_LABEL:
        # A `class` of business, economy and first does not stand in the way of `churned`.
        best = [name for name in best if not _has_many_words(profiles[name])] or best
        if len(best) == 1:
            best += _rivals(best[0], profiles)
    if len(best) > 1:
        raise BadDataError(f"the label may be {' or '.join(map(quoted, best))}; choose with --label")
    return best[0]


def unnamed_label(profiles: Profiles, width: int) -> str:
    """The first or the last column, if one has two classes and the other can be no label of any task."""
    used = _with_values(profiles)
    ends = used if len(used) < 2 else [used[0], used[-1]]
    plausible = [end for end in ends if end.binary or end.like_outcomes]
    if len(plausible) != 1 or not plausible[0].binary:
        raise BadDataError(
            "there is no header, and it is not clear which column is the label; "
            f"give its number (1 to {width}) with --label"
        )
    return plausible[0].column.name


def ratings_names(profiles: Profiles) -> dict[str, str]:
    """Names for the columns, if they hold user, item, rating and perhaps a time, as MovieLens's do."""
    used = _with_values(profiles)
    if len(used) not in (3, 4):
        return {}
    user, item, rating, *times = used
    has_ids = all(profile.whole or profile.kind == Kind.TEXT for profile in (user, item))
    has_times = all(time.like_unix_times or time.kind == Kind.DATE for time in times)
    if not (rating.like_ratings and has_ids and has_times):
        return {}
    # Where rows are sorted by user, a short file may hold only users 1 and 2, which look like labels.
    counts_up = len(user.values) and user.values[0] == 1 and (user.values[1:] >= user.values[:-1]).all()
    if user.binary and not counts_up:
        return {}
    return {profile.column.name: name for profile, name in zip(used, _RATINGS_COLUMNS, strict=False)}


def _with_values(profiles: Profiles) -> list[ColumnProfile]:
    return [profile for profile in profiles.values() if profile.kind != Kind.EMPTY]


def _usable(profiles: Profiles) -> list[str]:
    no_label = (Kind.EMPTY, Kind.DATE, Kind.ROW_ID)
    return [name for name, profile in profiles.items() if profile.kind not in no_label]


def _has_many_words(profile: ColumnProfile) -> bool:
    return not (profile.numeric or profile.binary) and len(profile.classes) > 2


def _rank_in_place(name: str, profiles: Profiles) -> int | None:
    """A name that is as often a feature's, such as `default`, counts only in the first or last column."""
    rank = label_rank(name)
    if rank != POSSIBLE_LABEL:
        return rank
    used = _usable(profiles)
    is_at_an_end = name in used[:1] + used[-1:]
    return USUAL_LABEL if is_at_an_end and not _has_many_words(profiles[name]) else None


def _rivals(name: str, profiles: Profiles) -> list[str]:
    """The columns that look as much like a label. `y` may be a coordinate, and `rating` a feature."""
    is_y = words(name) == ("y",)
    if profiles[name].binary and (is_y or names_outcome(name)):
        return []
    used = _usable(profiles)
    ends = used[:1] + used[-1:]
    axes = [other for other in used if is_y and words(other) in (("x",), ("z",))]
    two_classes = [
        other
        for other in used
        if other != name and profiles[other].binary and len(profiles[other].classes) > 1
    ]
    if axes and (two_classes or name not in ends):
        return two_classes or [end for end in ends if end not in axes][-1:]
    return [other for other in two_classes if other in ends and name not in ends]
