"""Avro container files, in our own event schema or in any other record schema."""

from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import fastavro
import numpy as np

from occfm_worker.datafiles.chunks import Chunk, Layout
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.nested import Flattener

_ROWS_A_CHUNK = 8192


class AvroContainer(Layout):
    description = "an Avro container"
    unit = "row"
    nested = True

    def chunks(self) -> Iterator[Chunk]:
        done = 0
        with self._source.open() as stream:
            records = _records(stream.data)
            while batch := list(islice(records, _ROWS_A_CHUNK)):
                rows = np.arange(done, done := done + len(batch)) + 1
                flattener = Flattener(rows, typed=True).add_all("", batch)
                yield Chunk(rows, flattener.columns(), stream.progress(), flattener.features())


def _records(data: IO[bytes]) -> Iterator[dict[str, Any]]:
    row = 1
    try:
        for record in fastavro.reader(data):
            if not isinstance(record, dict):
                raise BadDataError("the container holds plain values, not records with fields", row)
            yield record
            row += 1
    except BadDataError:
        raise
    except Exception as error:  # fastavro and each codec's library raise whatever the damage leads them to.
        reason = str(error) or type(error).__name__
        raise BadDataError(f"the Avro container cannot be read from here on ({reason})", row) from None
