"""Which field suits a column of features, given whether its role asks for numbers, categories or both."""

from collections.abc import Callable

from occfm.features.signature import BYTES, CELL, ID, NUMERAL, TEXT, Field, Kind
from occfm_worker.datafiles.features import Origin, Reading
from occfm_worker.datafiles.fields import FileFields, is_in_event_map
from occfm_worker.datafiles.inference.profile import ColumnProfile
from occfm_worker.datafiles.inference.profile import Kind as Looks
from occfm_worker.datafiles.mapped import FileMapping


def unmapped_reading(
    profile: ColumnProfile, kind: Kind, origin: Origin, fields: FileFields, name_of: Callable[[str], str]
) -> Reading:
    """How a column is read where no mapping lists features. `name_of` gives a column's name as a feature."""
    column = profile.column
    name = name_of(column.name)
    is_flagged = origin == "flag"
    in_event_map = is_in_event_map(column.name)
    if column.of_list is None:
        field = _field_of_column(name, profile, kind)
    elif is_flagged and kind is Kind.NUMBER and column.of_list.kind is Kind.CATEGORY:
        field = Field(name, kind)
    else:
        # Unless a flag says, a list's numbers are a vector and its texts are categories.
        kind = kind if is_flagged else column.of_list.kind
        field = _field_of_column(name_of(column.of_list.name), profile, kind)._replace(is_list=True)
    if in_event_map and column.stored in ("text", "quoted") and kind is Kind.CATEGORY:
        field = field._replace(kind=kind, form=TEXT)

    # As for the mapper, all that lies within a top-level entry is one group. A table has only so many.
    if column.flat:
        field = field._replace(group=name)
    elif not in_event_map and (column.of_list or "." in name):
        field = field._replace(group=name.partition(".")[0])
    return fields.settled(name, column, field, origin, is_declared=is_flagged)


def mapped_reading(
    profile: ColumnProfile, kind: Kind, origin: Origin, fields: FileFields, mapping: FileMapping
) -> Reading:
    """How a column is read that lies in a field of the mapping."""
    column = profile.column
    mapped = mapping.declared_field(column, kind if origin == "flag" else None)
    name = mapping.feature_name(column.name)
    if not column.flat:  # The mapper reads it, so this only describes it.
        return Reading(name, fields.signature.get(name) or Field(name, kind), origin)
    if column.values:
        return fields.as_in_a_topic(name, column, mapped)

    if mapped.kind in (Kind.BOOLEAN, Kind.TIME, Kind.WORDS):
        kind = mapped.kind
    field = _field_of_column(name, profile, kind)._replace(group=mapped.name)
    is_declared = origin == "flag" or mapped.kind not in (None, Kind.ANY)
    reading = fields.settled(name, column, field, origin, is_declared=is_declared)
    is_guessed_amount = reading.field.kind is Kind.NUMBER and not (is_declared or reading.origin == "model")
    mapping.note_whole_numbers(column, is_guessed_amount and profile.kind in (Looks.ID, Looks.WHOLE))
    return reading


def _field_of_column(name: str, profile: ColumnProfile, kind: Kind) -> Field:
    column = profile.column
    if kind is Kind.TIME or (kind is Kind.NUMBER and column.stored == "time"):
        return Field(name, Kind.TIME, "ms")
    if kind is not Kind.CATEGORY:
        return Field(name, kind)
    if column.stored == "boolean":
        return Field(name, Kind.BOOLEAN)
    if column.stored == "time":
        return Field(name, kind, "ms")
    if column.stored == "bytes":
        return Field(name, kind, BYTES)
    if column.stored == "text" or profile.mixed_codes:
        return Field(name, kind, CELL)
    if profile.numeric:
        return Field(name, kind, ID if profile.whole else NUMERAL)
    if profile.classes and profile.classes <= {"true", "false"}:
        return Field(name, Kind.BOOLEAN)
    return Field(name, kind, CELL)
