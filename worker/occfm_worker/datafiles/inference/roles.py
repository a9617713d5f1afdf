"""Which column is the label, which the time, and which are features of what kind."""

import re
from collections import Counter
from enum import StrEnum

from occfm.features.id_names import names_id
from occfm.features.signature import Kind as FieldKind
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.features import Origin, Reading
from occfm_worker.datafiles.fields import EVENT_MAPS, FileFields, is_in_event_map
from occfm_worker.datafiles.inference.column_fields import mapped_reading, unmapped_reading
from occfm_worker.datafiles.inference.label_column import named_label, ratings_names, unnamed_label
from occfm_worker.datafiles.inference.naming import (
    CERTAIN_LABEL_TIME,
    best_named,
    label_time_rank,
    names_opposite,
    names_weight,
    time_rank,
)
from occfm_worker.datafiles.inference.numbers import Decimal
from occfm_worker.datafiles.inference.profile import ColumnProfile, Kind
from occfm_worker.datafiles.inference.time_columns import event_time, follows_events
from occfm_worker.datafiles.mapped import FileMapping
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.row_groups import Column, FileReader, RowGroup


class ColumnRole(StrEnum):
    """What a column is used for. Each value but `BOTH` is also the flag that gives a column this role."""

    LABEL = "label"
    TIME = "time"
    LABEL_TIME = "label-time"
    WEIGHT = "weight"
    INCUMBENT = "incumbent"
    POSITION = "position"
    GROUP = "group"
    PROPENSITY = "propensity"
    NUMERIC = "numeric"
    CATEGORICAL = "categorical"
    TEXT = "text"
    BOTH = "numeric and categorical"
    IGNORED = "ignore"


_KIND_OF_ROLE = {
    ColumnRole.NUMERIC: FieldKind.NUMBER,
    ColumnRole.CATEGORICAL: FieldKind.CATEGORY,
    ColumnRole.POSITION: FieldKind.CATEGORY,
    ColumnRole.TEXT: FieldKind.WORDS,
    ColumnRole.BOTH: FieldKind.BOTH,
}
"""The roles of features."""
_ROLE_OF_FIELD = {
    FieldKind.NUMBER: ColumnRole.NUMERIC,
    FieldKind.TIME: ColumnRole.NUMERIC,
    FieldKind.CATEGORY: ColumnRole.CATEGORICAL,
    FieldKind.BOOLEAN: ColumnRole.CATEGORICAL,
    FieldKind.WORDS: ColumnRole.TEXT,
    FieldKind.BOTH: ColumnRole.BOTH,
}
_ROLES_BESIDE_A_MAPPING = (ColumnRole.TIME, ColumnRole.WEIGHT, ColumnRole.INCUMBENT, ColumnRole.GROUP)
"""A column with one of these is a feature too, if the mapping lists it."""
_ROLE_OF_KIND = {
    Kind.NUMBER: ColumnRole.NUMERIC,
    Kind.WHOLE: ColumnRole.BOTH,
    Kind.ID: ColumnRole.CATEGORICAL,
    Kind.TEXT: ColumnRole.CATEGORICAL,
    # No later event has the same date or row id, so there is nothing to learn from either.
    Kind.DATE: ColumnRole.IGNORED,
    Kind.ROW_ID: ColumnRole.IGNORED,
}


class Roles:
    """The role of each of a file's columns, and how those that are features are read.

    Roles are decided on the `first` row group. A column that has no value there gets its role where it first
    has one. Flags come first, then the mapping, then a model that the file continues, then what the file
    declares, and last the guesses.
    """

    def __init__(
        self,
        first: RowGroup,
        reader: FileReader,
        options: DataOptions,
        mapping: FileMapping | None,
        fields: FileFields,
    ) -> None:
        self._reader = reader
        self._options = options
        self._mapping = mapping
        self._fields = fields
        self.readings: dict[str, Reading] = {}
        """How each column that is a feature is read."""
        self._roles: dict[str, ColumnRole] = {}
        self._prefix_roles: dict[str, ColumnRole] = {}
        """Roles for all the columns within a nested field, by the prefix of their names."""
        self._settled: set[str] = set()
        self._derived: set[str] = set()
        """The columns whose roles were left to the mapping, to a model, or to their own looks."""

        self._profiles = {name: ColumnProfile(column) for name, column in first.columns.items()}
        self._decimals = {name: profile.decimal for name, profile in self._profiles.items()}
        marks = Counter(filter(None, self._decimals.values()))
        self._usual_decimal = marks.most_common(1)[0][0] if marks else None
        for name, column in first.columns.items():
            if self.decimal(name) == "comma":
                self._profiles[name] = ColumnProfile(column, "comma")
        self._ratings_names = {} if reader.named else ratings_names(self._profiles)

        self._follow_flags()
        if mapping is None:
            self._follow_event_schema()
        self._follow_ratings_names()
        self._guess_single_roles()
        self._no_label_times = set(self._roles)
        """The columns that are known not to hold the labels' times."""
        self.look_for_label_time(first)
        self.settle_features()
        self._first_columns = [name for name, profile in self._profiles.items() if profile.kind != Kind.EMPTY]

    def settle_features(self) -> None:
        """Decides how the first row group's columns are read, afresh once `fields` has a model's."""
        for name in self._derived:
            del self._roles[name]
        self._derived.clear()
        self._settled.clear()
        self.readings.clear()
        for profile in self._profiles.values():
            self._settle(profile)

    def column(self, role: ColumnRole) -> str | None:
        """The name of the first column that has this role."""
        return next((name for name, found in self._roles.items() if found == role), None)

    def look_for_label_time(self, group: RowGroup) -> None:
        """Gives the labels' times to a column of this group, if none has them yet and one is named so.

        Where only positives have a time, the first may come anywhere in the file.
        """
        if self.column(ColumnRole.LABEL_TIME):
            return
        candidates = []
        for name in [name for name in group.columns if name not in self._no_label_times]:
            if self._label_time_rank(name) is None or not self._is_free(name):
                self._no_label_times.add(name)
            elif group.columns[name].cells.filled().any():
                candidates.append(name)
        self._no_label_times.update(candidates)
        sound = [name for name in candidates if self._holds_label_times(name, group)]
        best = best_named(sound, self._label_time_rank)
        if len(best) > 1 and self._options.label_delay is None:
            choices = " or ".join(map(quoted, best))
            raise BadDataError(f"the labels' times may be {choices}; choose with --label-time")
        if best:
            self._roles[best[0]] = ColumnRole.LABEL_TIME

    def may_have_label_times(self, first: RowGroup) -> bool:
        """Whether a column has the labels' times, or may yet get them after the `first` row group."""
        is_undecided = self._reader.nested or not self._no_label_times.issuperset(first.columns)
        return is_undecided or self.column(ColumnRole.LABEL_TIME) is not None

    def reading(self, column: Column) -> Reading | None:
        """How a column of any row group becomes features. None if it is no feature."""
        if column.name not in self._settled and column.cells.filled().any():
            self._decimals[column.name] = ColumnProfile(column).decimal
            self._settle(ColumnProfile(column, self.decimal(column.name)))
        return self.readings.get(column.name)

    def decimal(self, name: str) -> Decimal | None:
        """A column's decimal mark: the flag's, or else its own, or else that of most other columns."""
        return self._options.decimal or self._decimals.get(name) or self._usual_decimal

    def fields(self, role: ColumnRole) -> list[str]:
        """The names, as features have them, of the columns with this role and a value in the first group."""
        return [self._field(name) for name in self._first_columns if self._roles[name] == role]

    def _field(self, name: str) -> str:
        is_read = name in self.readings
        return self._feature_name(name) if is_read else self._ratings_names.get(name, name)

    def _feature_name(self, name: str) -> str:
        if self._mapping:
            return self._mapping.feature_name(name)
        if is_in_event_map(name):
            return name.partition(".")[2]
        return self._ratings_names.get(name, name)

    def _follow_ratings_names(self) -> None:
        single_roles = {"rating": ColumnRole.LABEL, "timestamp": ColumnRole.TIME}
        for name, field in self._ratings_names.items():
            if field not in single_roles:
                self._roles.setdefault(name, ColumnRole.CATEGORICAL)
            elif self.column(single_roles[field]) is None:
                self._roles.setdefault(name, single_roles[field])

    def _guess_single_roles(self) -> None:
        """Finds the label, the time and the weight, where nothing has named them."""
        if self.column(ColumnRole.LABEL) is None:
            # A column of times, wherever it stands, does not keep the label from being at an end.
            free = {name: profile for name, profile in self._free().items() if time_rank(name) is None}
            label = named_label(free) if self._reader.named else unnamed_label(free, len(self._profiles))
            self._roles[label] = ColumnRole.LABEL
        if self.column(ColumnRole.TIME) is None:
            time = event_time(self._free(), self.column(ColumnRole.LABEL) or "", is_needed=self._needs_time())
            if time:
                self._roles[time] = ColumnRole.TIME
        weight = next(filter(names_weight, self._free()), None)
        if self.column(ColumnRole.WEIGHT) is None and weight:
            self._roles[weight] = ColumnRole.WEIGHT

    def _settle(self, profile: ColumnProfile) -> None:
        """Gives a column its role, and its reading if it is a feature. An empty one with no role waits."""
        name, mapping = profile.column.name, self._mapping
        for prefix, role in self._prefix_roles.items():
            if name.startswith(prefix):
                self._roles.setdefault(name, role)
        is_given = name in self._roles
        if not is_given:
            if profile.kind == Kind.EMPTY:
                return
            self._derived.add(name)
            self._roles[name] = (
                self._mapped_role(profile, mapping) if mapping else self._guessed_role(profile)
            )
        self._settled.add(name)

        role = self._roles[name]
        origin: Origin = "flag" if is_given else "guess"
        if mapping and mapping.field_of(name) and (not is_given or role in _ROLES_BESIDE_A_MAPPING):
            role = self._mapped_role(profile, mapping)
            origin = "mapping"
        if self._reader.localised and not self.decimal(name) and role != ColumnRole.IGNORED:
            profile.refuse_thousands_points()
        if role not in _KIND_OF_ROLE:
            return
        if mapping:
            reading = mapped_reading(profile, _KIND_OF_ROLE[role], origin, self._fields, mapping)
        else:
            reading = unmapped_reading(profile, _KIND_OF_ROLE[role], origin, self._fields, self._feature_name)
        self.readings[name] = reading
        if not is_given:
            is_position = mapping is not None and reading.name == mapping.position
            self._roles[name] = (
                ColumnRole.POSITION if is_position else _ROLE_OF_FIELD.get(reading.field.kind, role)
            )

    def _guessed_role(self, profile: ColumnProfile) -> ColumnRole:
        column = profile.column
        label = self.column(ColumnRole.LABEL) or ""
        # As a feature, a label that some records spell or shape differently would give the answer away.
        if self._reader.nested and f"{column.name}.".casefold().startswith(f"{label}.".casefold()):
            cause = "may be the label in another form; mend it, or use --ignore"
            raise column.fault(int(column.cells.filled().argmax()), cause)
        if column.name in self._reader.no_features:
            return ColumnRole.IGNORED
        if inherited := self._fields.inherited.get(self._feature_name(column.name)):
            by_looks = ColumnRole.NUMERIC if profile.numeric else ColumnRole.CATEGORICAL
            return _ROLE_OF_FIELD.get(inherited.kind, by_looks)
        if profile.kind == Kind.TEXT:
            profile.refuse_units()
        # When an outcome came, or that it came at all, gives the answer away too.
        if self._label_time_rank(column.name) is not None or names_opposite(column.name, label):
            return ColumnRole.IGNORED
        # So does pandas' nameless index, in a table that was sorted by its label before it was shuffled.
        if self._reader.named and column.name == "column1" and profile.whole and profile.all_distinct:
            return ColumnRole.IGNORED
        if self._reader.tabular and profile.like_free_text:
            return ColumnRole.TEXT
        return _ROLE_OF_KIND[profile.kind] if self._reader.tabular else ColumnRole.NUMERIC

    def _mapped_role(self, profile: ColumnProfile, mapping: FileMapping) -> ColumnRole:
        column = profile.column
        field = mapping.field_of(column.name)
        if field is None:
            return ColumnRole.IGNORED
        if field.kind is FieldKind.NUMBER or (column.stored == "time" and not field.categorical):
            return ColumnRole.NUMERIC
        looks_numeric = (
            column.stored == "unknown" and profile.numeric and not (profile.padded or profile.mixed_codes)
        )
        name = mapping.feature_name(column.name)
        is_id = field.kind is None and profile.whole and names_id(name)
        if field.categorical or is_id or name == mapping.position:
            return ColumnRole.CATEGORICAL
        is_number = looks_numeric or column.stored in ("whole", "fractional")
        return ColumnRole.NUMERIC if is_number else ColumnRole.CATEGORICAL

    def _free(self) -> dict[str, ColumnProfile]:
        """The columns that have no role yet, and are not mapped to features."""
        return {
            name: each
            for name, each in self._profiles.items()
            if name not in self._roles and self._is_free(name)
        }

    def _is_free(self, name: str) -> bool:
        """Whether a column lies outside the nested fields that have a role, and outside the mapped ones."""
        is_mapped = self._mapping and self._mapping.field_of(name)
        return not (is_mapped or name.startswith(tuple(self._prefix_roles)))

    def _needs_time(self) -> bool:
        """Whether the flags or a column of labels' times show that the events have times."""
        options = self._options
        if options.order == "time" or options.label_time or options.time_format:
            return True
        return any(self._label_time_rank(name) == CERTAIN_LABEL_TIME for name in self._free())

    def _label_time_rank(self, name: str) -> int | None:
        return label_time_rank(name, self.column(ColumnRole.LABEL) or "")

    def _holds_label_times(self, name: str, group: RowGroup) -> bool:
        if self._label_time_rank(name) == CERTAIN_LABEL_TIME:
            return True
        time = self.column(ColumnRole.TIME) or ""
        return time in group.columns and follows_events(name, time, group, self._options.time_format)

    def _follow_event_schema(self) -> None:
        """The fields of our own event schema mean in a file what they mean in a topic."""
        of_maps = {f"{name}.": _ROLE_OF_FIELD[kind] for name, kind in EVENT_MAPS.items()}
        self._prefix_roles = of_maps | self._prefix_roles
        if "event_id" in self._profiles and "event_time" in self._profiles:
            self._roles.setdefault("event_id", ColumnRole.IGNORED)
            others = self._profiles.keys() - {"event_id", "event_time", "label", "weight", "incumbent"}
            if all(map(is_in_event_map, others)):
                for role in (ColumnRole.WEIGHT, ColumnRole.INCUMBENT):
                    self._roles.setdefault(role.value, ColumnRole.IGNORED if self.column(role) else role)

    def _follow_flags(self) -> None:
        for role in ColumnRole:
            given = getattr(self._options, role.replace("-", "_"), None) or ()
            if isinstance(given, str):
                names = [self._one_column(given, role)]
            else:
                names = [name for wanted in given for name in self._columns(wanted, role)]
            for name in names:
                if self._roles.setdefault(name, role) != role:
                    raise BadDataError(
                        f"column {quoted(name)} is named in both --{self._roles[name]} and --{role}"
                    )

    def _one_column(self, wanted: str, role: ColumnRole) -> str:
        """The column that a flag names, by its name or its number."""
        names = list(self._profiles)
        if name := self._named(wanted):
            return name
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return names[int(wanted) - 1]
        columns = listed([self._field(name) for name in names], 40)
        raise BadDataError(f"--{role} names {quoted(wanted)}, but the columns are {columns}")

    def _columns(self, wanted: str, role: ColumnRole) -> list[str]:
        """The columns that a flag for several names, which also takes ranges, lists and nested fields.

        A nested field's role is noted by its prefix, since later rows may have further columns within it.
        """
        names = list(self._profiles)
        if name := self._named(wanted):
            return [name]
        prefix = wanted.strip().casefold() + "."
        if within := [name for name in names if name.casefold().startswith(prefix)]:
            self._prefix_roles[within[0][: len(prefix)]] = role
            return []
        span = re.fullmatch(r"(\d+)-(\d+)", wanted)
        if span and 1 <= int(span[1]) <= int(span[2]) <= len(names):
            return names[int(span[1]) - 1 : int(span[2])]
        items = [item.strip() for item in wanted.split(",") if item.strip()]
        if "," in wanted and items:
            return [name for item in items for name in self._columns(item, role)]
        return [self._one_column(wanted, role)]

    def _named(self, wanted: str) -> str | None:
        """The column of exactly this name, or else the first that has it in another letter case."""
        if wanted in self._profiles:
            return wanted
        folded = wanted.strip().casefold()
        return next((name for name in self._profiles if folded in (name.casefold(), self._field(name))), None)
