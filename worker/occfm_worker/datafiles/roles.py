"""Which column is the label, which the time, and which are features of what kind."""

from collections import Counter
from collections.abc import Callable
from enum import StrEnum

from occfm_worker.datafiles.chunks import Chunk, Column, Layout
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.naming import label_rank, names_weight, time_rank
from occfm_worker.datafiles.numbers import Decimal
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.profile import ColumnProfile, Kind

_RATINGS_COLUMNS = ("user", "item", "rating", "timestamp")


class ColumnRole(StrEnum):
    """Each value is also the name of the flag that gives a column this role."""

    LABEL = "label"
    TIME = "time"
    LABEL_TIME = "label-time"
    WEIGHT = "weight"
    INCUMBENT = "incumbent"
    NUMERIC = "numeric"
    CATEGORICAL = "categorical"
    IGNORED = "ignore"


_EVENT_MAPS = {
    "numeric.": ColumnRole.NUMERIC,
    "categorical.": ColumnRole.CATEGORICAL,
    "tags.": ColumnRole.CATEGORICAL,
}
_ROLE_OF_KIND = {
    Kind.NUMBER: ColumnRole.NUMERIC,
    Kind.ID: ColumnRole.CATEGORICAL,
    Kind.TEXT: ColumnRole.CATEGORICAL,
    # No later event has the same date or row id, so there is nothing to learn from either.
    Kind.DATE: ColumnRole.IGNORED,
    Kind.ROW_ID: ColumnRole.IGNORED,
}


class Roles:
    """Decided on the first chunk. A column that has no value there gets its role where it first has one."""

    def __init__(self, first: Chunk, layout: Layout, options: DataOptions) -> None:
        self._options, self._localised, named = options, layout.localised, layout.named
        self._nested = layout.nested
        self._profiles = {name: ColumnProfile(column) for name, column in first.columns.items()}
        self._roles: dict[str, ColumnRole] = {}
        self._fields: dict[str, str] = {}
        self._groups: dict[str, ColumnRole] = {}
        """Roles for all the columns within a nested field, by the prefix of their names."""
        self.booleans: set[str] = set()
        self.whole_ids: dict[str, bool] = {}
        """The categorical columns of whole numbers, and whether that role is only a guess."""
        marks = Counter(profile.decimal for profile in self._profiles.values() if profile.decimal)
        self._usual_decimal = marks.most_common(1)[0][0] if marks else None
        self._decimals = {name: profile.decimal for name, profile in self._profiles.items()}
        for name, column in first.columns.items():
            if self.decimal(name) == "comma":
                self._profiles[name] = ColumnProfile(column, "comma")
        ratings = {} if named else self._ratings_layout()
        self._fields |= ratings
        self._follow_flags()
        self._follow_event_schema()
        for name, field in ratings.items():
            role = {"rating": ColumnRole.LABEL, "timestamp": ColumnRole.TIME}.get(
                field, ColumnRole.CATEGORICAL
            )
            if role == ColumnRole.CATEGORICAL or self.column(role) is None:
                self._roles.setdefault(name, role)
        if self.column(ColumnRole.LABEL) is None:
            self._roles[self._named_label() if named else self._unnamed_label()] = ColumnRole.LABEL
        if self.column(ColumnRole.TIME) is None and (time := self._likely_time()):
            self._roles[time] = ColumnRole.TIME
        if self.column(ColumnRole.WEIGHT) is None and (
            weight := next(filter(names_weight, self._unassigned()), "")
        ):
            self._roles[weight] = ColumnRole.WEIGHT
        for profile in self._profiles.values():
            self._settle(profile)
        self._order = [name for name, profile in self._profiles.items() if profile.kind != Kind.EMPTY]
        self._profiles = {}

    def column(self, role: ColumnRole) -> str | None:
        return next((name for name, found in self._roles.items() if found == role), None)

    def role(self, column: Column) -> ColumnRole | None:
        if column.name not in self._roles and column.cells.filled().any():
            self._decimals[column.name] = ColumnProfile(column).decimal
            self._settle(ColumnProfile(column, self.decimal(column.name)))
        return self._roles.get(column.name)

    def field(self, name: str) -> str:
        """The name under which a column's features are known."""
        return self._fields.get(name, name)

    def decimal(self, name: str) -> Decimal | None:
        return self._options.decimal or self._decimals.get(name) or self._usual_decimal

    def fields(self, role: ColumnRole) -> list[str]:
        """Of the columns that have this role, and values, in the first chunk."""
        return [self.field(name) for name in self._order if self._roles.get(name) == role]

    def _settle(self, profile: ColumnProfile) -> None:
        name = profile.column.name
        for prefix, role in self._groups.items():
            if name.startswith(prefix):
                self._roles.setdefault(name, role)
        guessed = name not in self._roles
        # As a feature, a label that some records spell or shape differently would give the answer away.
        label = (self.column(ColumnRole.LABEL) or "").casefold()
        if guessed and self._nested and f"{name.casefold()}.".startswith(f"{label}."):
            raise profile.column.fault(
                int(profile.column.cells.filled().argmax()),
                "may be the label in another form; mend it, or use --ignore",
            )
        if guessed and profile.kind != Kind.EMPTY:
            if profile.kind == Kind.TEXT:
                profile.refuse_units()
            self._roles[name] = _ROLE_OF_KIND[profile.kind]
        if self._localised and not self.decimal(name) and self._roles.get(name) != ColumnRole.IGNORED:
            profile.refuse_thousands_points()
        if name.startswith(tuple(_EVENT_MAPS)):
            self._fields[name] = name.partition(".")[2]
        elif self._roles.get(name) == ColumnRole.CATEGORICAL and profile.column.stored != "text":
            if profile.numeric and profile.whole:
                self.whole_ids[name] = guessed
            elif profile.binary and not profile.numeric:
                self.booleans.add(name)

    def _free(self) -> list[str]:
        """The columns that have values, and no role yet."""
        return [name for name in self._unassigned() if self._profiles[name].kind != Kind.EMPTY]

    def _unassigned(self) -> list[str]:
        grouped = tuple(self._groups)
        return [name for name in self._profiles if name not in self._roles and not name.startswith(grouped)]

    def _follow_event_schema(self) -> None:
        """The fields of our own event schema mean in a file what they mean in a topic."""
        self._groups = _EVENT_MAPS | self._groups
        if "event_id" in self._profiles and "event_time" in self._profiles:
            self._roles.setdefault("event_id", ColumnRole.IGNORED)
            others = self._profiles.keys() - {"event_id", "event_time", "label", "weight", "incumbent"}
            if all(name.startswith(tuple(_EVENT_MAPS)) for name in others):
                for role in (ColumnRole.WEIGHT, ColumnRole.INCUMBENT):
                    self._roles.setdefault(role.value, ColumnRole.IGNORED if self.column(role) else role)

    def _follow_flags(self) -> None:
        for role in ColumnRole:
            given = getattr(self._options, role.replace("-", "_")) or ()
            for wanted in [given] if isinstance(given, str) else given:
                for name in self._resolve(wanted, role, single=isinstance(given, str)):
                    if self._roles.setdefault(name, role) != role:
                        raise BadDataError(
                            f"column {quoted(name)} is named in both --{self._roles[name]} and --{role}"
                        )

    def _resolve(self, wanted: str, role: ColumnRole, single: bool) -> list[str]:
        names = list(self._profiles)
        if wanted in names:
            return [wanted]
        if found := [name for name in names if wanted.strip().casefold() in self._spellings(name)]:
            return found[:1]
        if not single and any(name.startswith(f"{wanted}.") for name in names):
            self._groups[f"{wanted}."] = role
            return []
        first, dash, last = wanted.partition("-")
        last = last if dash and not single else first
        if (
            first.isdecimal()
            and last.isdecimal()
            and not (dash and single)
            and 1 <= int(first) <= int(last) <= len(names)
        ):
            return names[int(first) - 1 : int(last)]
        if not single and (parts := [part for part in wanted.split(",") if part.strip()]) not in (
            [wanted],
            [],
        ):
            return [name for part in parts for name in self._resolve(part.strip(), role, single)]
        columns = listed([self.field(name) for name in names], 40)
        raise BadDataError(f"--{role} names {quoted(wanted)}, but the columns are {columns}")

    def _spellings(self, name: str) -> tuple[str, str]:
        return name.casefold(), self.field(name).casefold()

    def _ratings_layout(self) -> dict[str, str]:
        """User, item, rating and perhaps a time: how MovieLens and most other ratings are published."""
        used = [profile for profile in self._profiles.values() if profile.kind != Kind.EMPTY]
        if len(used) not in (3, 4) or not used[2].like_ratings:
            return {}
        if len(used) == 4 and not (used[3].like_unix_times or used[3].kind == Kind.DATE):
            return {}
        ids = all(profile.whole or profile.kind == Kind.TEXT for profile in used[:2])
        # Where rows are sorted by user, a short file may hold only users 1 and 2, which look like labels.
        first = used[0].values
        label_first = used[0].binary and not (len(first) and first[0] == 1 and all(first[1:] >= first[:-1]))
        if not ids or label_first:
            return {}
        return {profile.column.name: field for profile, field in zip(used, _RATINGS_COLUMNS, strict=False)}

    def _best_named(self, names: list[str], rank_of: Callable[[str], int | None]) -> list[str]:
        ranks = {name: (name.count("."), rank) for name in names if (rank := rank_of(name)) is not None}
        return [name for name, rank in ranks.items() if rank == min(ranks.values())]

    def _named_label(self) -> str:
        unassigned = self._unassigned()
        best = self._best_named(unassigned, label_rank)
        if len(best) > 1:
            raise BadDataError(f"the label may be {' or '.join(map(quoted, best))}; choose with --label")
        if not best:
            raise BadDataError(f"name the label's column with --label: one of {listed(unassigned, 40)}")
        return best[0]

    def _unnamed_label(self) -> str:
        free = self._free()
        ends = [name for name in dict.fromkeys(free[:1] + free[-1:]) if self._profiles[name].binary]
        if len(ends) != 1:
            raise BadDataError(
                "there is no header, and it is not clear which column is the label; "
                f"give its number (1 to {len(self._profiles)}) with --label"
            )
        return ends[0]

    def _likely_time(self) -> str | None:
        free = {name: self._profiles[name] for name in self._free()}
        timelike = [name for name, profile in free.items() if profile.numeric or profile.kind == Kind.DATE]
        dates = [name for name, profile in free.items() if profile.kind == Kind.DATE]
        return next(iter(self._best_named(timelike, time_rank) or dates), None)
