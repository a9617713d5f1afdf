import numpy as np
import pytest

from occfm_worker.datafiles import ordering
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.reader import open_data
from tests.support.data_files import as_jsonl, as_parquet, read, rows_in, rows_of_sales, sales, table_of


@pytest.mark.parametrize("run_size", [700, ordering.RUN_SIZE], ids=["spilled", "in memory"])
def test_time_order_is_a_stable_sort(saved, small_blocks, monkeypatch, run_size):
    monkeypatch.setattr(ordering, "RUN_SIZE", run_size)
    times = 1_700_000_000 + np.random.default_rng(0).integers(40, size=400)
    records = [record | {"timestamp": int(time)} for record, time in zip(sales(400), times, strict=True)]
    batches = list(open_data(saved(table_of(records))).batches())
    order = np.argsort(times, kind="stable")
    assert rows_in(batches) == rows_of_sales([records[row] for row in order])
    assert [int(number) for batch in batches for number in batch.events.ids.tolist()] == (order + 1).tolist()
    assert batches[-1].progress == 1


def row_numbers(data):
    return [int(number) for batch in data.batches() for number in batch.events.ids.tolist()]


def labelled(labels):
    return "a,label\n" + "".join(f"x,{label}\n" for label in labels)


def in_runs(mean_lengths, count):
    """Two classes in turn, in runs of random lengths."""
    lengths = np.random.default_rng(0).geometric(1 / np.tile(mean_lengths, count))
    return np.repeat(np.tile([0, 1], count), lengths)


MIXED = (np.random.default_rng(0).random(3000) < 0.2).astype(int)
STARS = np.random.default_rng(0).integers(1, 6, 3000)
NOISE = np.random.default_rng(0).normal(size=3000).round(3)
GROUPED = {
    "two runs": np.sort(MIXED),
    "a short file": np.sort(MIXED[:60])[::-1],
    "rare positives": [0] * 3000 + [1] * 8,
    "each month sorted": np.sort(MIXED.reshape(10, -1)).ravel(),
    "many blocks": np.repeat([0, 1] * 20, 75),
    "with strays": np.sort(MIXED) ^ (np.arange(3000) % 100 == 50),
    "oversampled": [*MIXED, *[1] * 1800],
    "ratings": np.sort(STARS),
    "ratings by class in any order": np.repeat([3, 1, 5, 2, 4], 300),
    "amounts": -np.sort(np.exp(3 * NOISE)).round(3),
}
STREAMS = {
    "mixed": MIXED,
    "rare positives": np.isin(np.arange(3000), [5, 2000, 2900]).astype(int),
    "short runs": in_runs([8, 6], 200),
    "bursts": in_runs([90, 25], 30),
    "ratings": STARS,
    "a random walk": NOISE.cumsum().round(3),
    "seasons": np.sin(np.arange(3000) / 100).round(3),
}


@pytest.mark.parametrize("name", GROUPED)
def test_a_file_that_is_sorted_by_its_label_is_shuffled(saved, small_blocks, name):
    path = saved(labelled(GROUPED[name]))
    data = open_data(path)
    numbers = row_numbers(data)
    assert sorted(numbers) == list(range(1, len(GROUPED[name]) + 1))
    assert abs(np.corrcoef(numbers, sorted(numbers))[0, 1]) < 0.3
    assert "shuffled" in data.timeline.order.describe() and not data.warnings()
    as_it_stands = open_data(path, DataOptions(order="file"))
    assert row_numbers(as_it_stands) == sorted(numbers)
    assert "grouped by their label" in as_it_stands.warnings()[0]


@pytest.mark.parametrize("name", STREAMS)
def test_labels_that_merely_come_in_runs_keep_their_order(saved, small_blocks, name):
    assert open_data(saved(labelled(STREAMS[name]))).timeline.order.name == "file"


def test_the_shuffle_is_the_same_in_any_format_and_however_the_file_is_cut(saved, tmp_path, monkeypatch):
    labels = [*np.sort(MIXED[:600]).tolist(), None, None]
    records = [{"a": f"x{row}", "label": label} for row, label in enumerate(labels)]
    expected = read(saved(as_parquet(records)))
    assert [row.label for row in expected[-3:]].count(None) == 2
    monkeypatch.setattr("occfm_worker.datafiles.text.BLOCK_BYTES", 997)
    monkeypatch.setattr(ordering, "RUN_SIZE", 700)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/1").write_text(as_jsonl(records[:480]))
    (tmp_path / "parts/2").write_text(as_jsonl(records[480:]))
    assert read(tmp_path / "parts") == expected
    libsvm = read(saved("".join(f"{label} 1:1\n" for label in labels[:600])))
    assert [row.label for row in libsvm] == [row.label for row in expected[:600]]


@pytest.mark.parametrize("run_size", [700, ordering.RUN_SIZE], ids=["spilled", "in memory"])
def test_a_file_that_is_newest_first_gives_the_rows_of_one_that_is_not(
    saved, small_blocks, monkeypatch, run_size
):
    monkeypatch.setattr(ordering, "RUN_SIZE", run_size)
    records = [record | {"timestamp": 1_700_000_000 + row // 7} for row, record in enumerate(sales(400))]
    path = saved(table_of(records[::-1]))
    assert read(path) == rows_of_sales(records)
    assert read(path, order="file") == rows_of_sales(records[::-1])


@pytest.mark.parametrize("keys", [("clicked",), ("timestamp", "clicked"), ("clicked", "timestamp")])
def test_rows_of_one_day_do_not_stay_grouped_by_their_label(saved, keys):
    records = [
        record | {"timestamp": 1_700_000_000 + row // 30 * 86_400} for row, record in enumerate(sales(900))
    ]
    rows = read(saved(table_of(sorted(records, key=lambda record: [record[key] for key in keys]))))
    assert [row.time_ms for row in rows] == [1000 * record["timestamp"] for record in records]
    assert np.mean(np.diff([row.label for row in rows]) != 0) == pytest.approx(0.5, abs=0.06)


def test_a_date_that_only_positives_have_does_not_order_the_rows(saved, small_blocks):
    content = "a,left_on,label\n" + "x,2024-01-05,1\n" * 200 + "x,,0\n" * 800
    assert open_data(saved(content)).timeline.order.name == "shuffled"


def test_public_streams_keep_their_order(data_folder):
    for name in ("elec.csv.gz", "ijcnn1.libsvm.bz2", "a9a.libsvm.gz", "news.csv.gz", "bikes.csv.gz"):
        assert not open_data(data_folder / name).timeline.order.needs_sort
