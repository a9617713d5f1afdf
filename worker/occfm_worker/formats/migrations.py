"""Brings what formats 1 and 2 stored into today's form, so that the other modules read only that.

Format 2 added these:

    journal entry   the logs' ids, each span's last record and corrected times, the limits among the
                    watermarks, challengers, replayed dead letters, and resharding
    checkpoint      chunks of open events, promotions, replays, the logs' ids, and the last records
    settings        the text of the schema files
    dead letter     its headers
    model delta     the format version in its file's name

Format 3 added these:

    journal entry   the changes to the signature, what the topics' history showed, and the join's window
    model           the signature

Most have a default that stands for their absence, and need no code here.
"""

from typing import Any

from occfm_worker.engine.records import Watermarks

DELTA_SUFFIX_OF_FORMAT_1 = ".safetensors"


def entry_from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """A journal entry's JSON in today's form. Its step is marked to be repeated under the old rules."""
    watermarks = Watermarks(*fields["marks"])._replace(fixed_idle=True)
    return fields | {"marks": list(watermarks), "logs": None, "standings": {}}


def entry_from_format_2(fields: dict[str, Any]) -> dict[str, Any]:
    """The same for format 2, which had no signature, and other rules of the join."""
    watermarks = Watermarks(*fields["marks"])._replace(before_format_3=True)
    return fields | {"signature": None, "marks": list(watermarks)}


def complete_progress(values: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `values`, with what format 1 lacks. They do not say which format they are of."""
    return {"in_force": {}, "logs": ["", {}], "closed_ms": 0, "replayed": {}, "replaying": 0} | values
