"""A range of the topics as a folder of Avro container files, which replays to the same result.

Records are saved as the engine got them, so a replay needs no broker, registry or field mapping:

    features.avro, labels.avro   the records, each with its partition and the step that took it
    names.avro                   the name of each feature key, if `explain.names` asked for values
    export.json                  the format's version, the settings and the counts; written last

Since format 2, the last also has `closes_until_ms`: how far the range let windows close.
Since format 3 it has `history_window_ms` and `history_corrects`, which are as in `Watermarks`.
Since format 3, each event has its features' tags. Keys and tags are stored as Avro's signed numbers.
The manifest then has `has_values`, which says whether names.avro is filled, the `signature`, and in
`field_parents` the tag of the field that each one lies within.
Since format 3, an event also has the `OPTIONAL_COLUMNS` of `Events`. Each is null only if the source lacks
it, so a position that was null is NaN here.
"""

from pathlib import Path
from typing import Any

FORMAT_VERSION = 3
MANIFEST = "export.json"

_RECORD = {
    "step": "long",
    "partition": "int",
    "id": "string",
    "time_ms": "long",
    "weight": "double",
    "label": ["null", "double"],
}
FIELDS: dict[str, dict[str, Any]] = {
    "features": _RECORD
    | {
        "incumbent": ["null", "double"],
        "keys": {"type": "array", "items": "long"},
        "values": {"type": "array", "items": "float"},
        "tags": {"type": "array", "items": "int"},
        "group": ["null", "string"],
        "rest_of_list": ["null", "int"],
        "position": ["null", "double"],
        "position_tag": ["null", "long"],
        "propensity": ["null", "double"],
        "copied": ["null", "bytes"],
    },
    "labels": _RECORD,
    "names": {"key": "long", "name": "string"},
}
"""The Avro type of each field, for each of the three files."""
OPTIONAL_COLUMNS = ("group", "rest_of_list", "position", "position_tag", "propensity", "copied")

Record = dict[str, Any]


def export_folder(path: Path) -> Path | None:
    """The folder of the export that a path names, by that folder or one of its files. None if it is none."""
    files = {MANIFEST, *(f"{part}.avro" for part in FIELDS)}
    folder = path.parent if path.name in files else path
    return folder if (folder / MANIFEST).is_file() else None
