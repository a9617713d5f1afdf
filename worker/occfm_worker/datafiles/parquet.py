"""Parquet files."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from occfm_worker.datafiles.arrow import arrow_chunk
from occfm_worker.datafiles.chunks import Chunk, Layout
from occfm_worker.datafiles.faults import BadDataError, quoted

_VALUES_A_CHUNK = 300_000


class Parquet(Layout):
    description = "Parquet"
    unit = "row"

    def chunks(self) -> Iterator[Chunk]:
        done = 0
        try:
            # Without a buffer size, Arrow reads a whole row group at a time, which may be the whole file.
            path = self._source.plain_path()
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
                names = file.schema_arrow.names
                if repeated := [name for place, name in enumerate(names) if name in names[:place]]:
                    raise BadDataError(f"more than one column is named {quoted(repeated[0])}")
                for batch in file.iter_batches(_rows_a_chunk(file.metadata), use_threads=False):
                    rows = np.arange(done, done := done + batch.num_rows) + 1
                    if len(rows):
                        yield arrow_chunk(batch, rows, done / file.metadata.num_rows, typed=True)
        except (pa.ArrowException, OSError) as error:
            cause = f"the Parquet file is cut short or damaged ({str(error).splitlines()[0]})"
            raise BadDataError(cause, done + 1 if done else None) from None


def _rows_a_chunk(metadata: pyarrow.parquet.FileMetaData) -> int:
    if not metadata.num_row_groups:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(place).num_values for place in range(group.num_columns))
    return int(np.clip(_VALUES_A_CHUNK * group.num_rows // max(values, 1), 1000, 65_536))
