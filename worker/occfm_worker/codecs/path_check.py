"""Checks a mapping against a schema that tells which paths there are. Types are checked in each record."""

from collections.abc import Callable

from occfm.features.mapping import FieldNames
from occfm_worker.codecs.format import BoundMapping, Required
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.input import TYPE

Absence = Callable[[FieldNames], str | None]
"""None if a record may have a value at this path. Otherwise a clause that says what there is instead."""


def check_paths(mapping: Mapping, required: Required, absence: Absence) -> BoundMapping:
    """Binds a mapping to such a schema. Raises `BadRecord` if all of its records would be dead letters."""

    def misfits(setting: str, *paths: FieldNames | None) -> dict[str, str]:
        found = {}
        for path in paths:
            # What starts with @ comes from the message, and not from a field.
            if (
                path
                and not path[0].startswith("@")
                and (instead := absence(path[:-1] if path[-1] == TYPE else path))
            ):
                name = ".".join(path)
                found[name] = f"{setting}: the schema has no field {name}; {instead}"
        return found

    section = mapping.section
    if unmet := misfits(f"{section}.where", *(condition.path for condition in mapping.where)):
        return BoundMapping(mapping, excluded=next(iter(unmet.values())))

    faults = list(misfits(f"{section}.id", *mapping.id).values())
    for setting in ("explode", "label", "time"):
        faults += misfits(f"{section}.{setting}", getattr(mapping, setting)).values()
    if required.features and not mapping.sources:
        faults.append(f"{section}.fields must list the features")
    if required.label and mapping.label is None:
        faults.append(f"{section}.label must give the label's path")
    missing = misfits(f"{section}.fields", *(path for source in mapping.sources for path in source.paths))
    if mapping.sources and all(".".join(source.path) in missing for source in mapping.sources):
        faults += missing.values()
    if faults and mapping.is_filtered:  # The schema may be that of an event type that `where` leaves out.
        return BoundMapping(mapping, fault=faults[0])
    if faults:
        raise BadRecord(Reason.MAPPING, faults[0])

    for setting in ("weight", "incumbent", "propensity", "position", "group"):
        missing |= misfits(f"{section}.{setting}", getattr(mapping, setting))
    missing |= misfits("output.copy", *(copy.path for copy in mapping.copy))
    return BoundMapping(mapping, missing)
