"""JSON Lines: one object on each line."""

import json
from collections import Counter
from typing import Any

import numpy as np

from occfm.features.respelling import union_value
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.nested import row_group_of
from occfm_worker.datafiles.row_groups import LineReader, RowGroup
from occfm_worker.datafiles.text import Block


class JsonLines(LineReader):
    """Reads one object from each line that is neither blank nor a comment."""

    description = "JSON Lines"
    nested = True

    def _read(self, block: Block) -> RowGroup:
        stripped = enumerate(map(str.strip, block.text.split("\n")), block.first_line)
        lines = {number: line for number, line in stripped if line and not line.startswith(("#", "//"))}
        records = list(map(_parsed, lines.values(), lines))
        return row_group_of(records, np.array(list(lines), np.int64), block.progress, typed=False)


def _parsed(text: str, line: int) -> dict[str, Any]:
    try:
        record = _DECODER.decode(text)
    except BadDataError as fault:
        raise BadDataError(str(fault), line) from None
    except (ValueError, RecursionError) as error:  # A number of thousands of digits is a plain ValueError.
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.lower()}, at character {error.colno}"
        advice = ""
        if text == "{" or text.startswith("["):
            advice = "; JSON Lines has one whole object on each line, which `jq -c` can write"
        raise BadDataError(f"this is not valid JSON ({cause}){advice}", line) from None
    if not isinstance(record, dict):
        raise BadDataError("this is not an object; `jq -c '.[]'` turns an array of objects into lines", line)
    return record


def _record(pairs: list[tuple[str, Any]]) -> Any:
    """Avro's JSON wraps a union's value in its type, as in {"int": 7} or {"com.shop.User": {...}}."""
    if len(pairs) == 1:
        value = union_value(*pairs[0])
        if value is not None:
            return value
    record = dict(pairs)
    if len(record) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise BadDataError(f"the key {quoted(repeated)} is repeated")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_record)
