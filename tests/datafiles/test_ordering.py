import numpy as np
import pytest

from occfm_worker.datafiles import ordering
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.reader import open_data
from tests.support.data_files import rows_in, rows_of_sales, sales, table_of


@pytest.mark.parametrize("run_size", [700, ordering.RUN_SIZE], ids=["spilled", "in memory"])
def test_time_order_is_a_stable_sort(saved, small_blocks, monkeypatch, run_size):
    monkeypatch.setattr(ordering, "RUN_SIZE", run_size)
    times = 1_700_000_000 + np.random.default_rng(0).integers(40, size=400)
    records = [record | {"timestamp": int(time)} for record, time in zip(sales(400), times, strict=True)]
    batches = list(open_data(saved(table_of(records)), DataOptions(order="time")).batches())
    order = np.argsort(times, kind="stable")
    assert rows_in(batches) == rows_of_sales([records[row] for row in order])
    assert [int(number) for batch in batches for number in batch.events.ids.tolist()] == (order + 1).tolist()
    assert batches[-1].progress == 1
