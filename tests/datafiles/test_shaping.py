"""A topic's where, explode and timestamp parts give in a file the events that they give in the topic."""

from datetime import UTC, datetime

import pytest

from occfm_worker.datafiles.reader import open_data
from occfm_worker.errors import UsageError
from occfm_worker.settings.input import InputSettings
from tests.codecs.topics import NOW_MS, array, record
from tests.support.data_files import as_avro, as_jsonl, as_parquet, rows_in, table_of

PAGE = record("Page", kind="string", at="long", ads=array(record("Ad", ad="long", clicked="boolean")))
PAGES = [
    {"kind": "page", "at": NOW_MS, "ads": [{"ad": 7, "clicked": False}, {"ad": 9, "clicked": True}]},
    {"kind": "test", "at": NOW_MS, "ads": [{"ad": 1, "clicked": True}]},
    {"kind": "page", "at": NOW_MS, "ads": []},
    {"kind": "page", "at": NOW_MS + 3_600_000, "ads": [{"ad": 9, "clicked": False}]},
]
HOUR = {"path": "at", "parts": ["hour"], "zone": "Europe/Oslo"}
FORMATS = {"jsonl": as_jsonl, "parquet": as_parquet, "table": table_of}


def opened(path, **mapping):
    return open_data(path, mapping=InputSettings(features=mapping))


@pytest.mark.parametrize("write", [as_jsonl, as_parquet, lambda pages: as_avro(pages, PAGE)])
def test_a_list_is_exploded(saved, write):
    mapping = {"explode": "ads", "id": ["@key", "ads.ad"], "where": {"kind": "page"}, "label": "ads.clicked"}
    data = opened(saved(write(PAGES)), time="at", fields=[HOUR], categorical=["ads.ad", "@index"], **mapping)
    assert [(row.label, set(row.features), row.time_ms) for row in rows_in(data.batches())] == [
        (0, {"at.hour=23", "ads.ad=7", "@index=0"}, NOW_MS),
        (1, {"at.hour=23", "ads.ad=9", "@index=1"}, NOW_MS),
        (0, {"at.hour=0", "ads.ad=9", "@index=0"}, NOW_MS + 3_600_000),
    ]
    assert data.skipped() == "2 lines (1 with no item to explode, 1 left out by where)"
    assert data.warnings() == []


@pytest.mark.parametrize("form", FORMATS)
def test_flat_rows_are_chosen_and_several_types_are_noticed(saved, small_blocks, form):
    moment = datetime.fromtimestamp(NOW_MS / 1000, UTC)
    rows = [
        {"kind": "view" if n % 50 > 40 else "ping", "at": moment, "city": f"c{n}", "n": n, "label": n % 2}
        for n in range(100)
    ]
    rows = rows if form == "parquet" else [row | {"at": moment.isoformat()} for row in rows]
    path, fields = saved(FORMATS[form](rows)), ["city", "n", HOUR, HOUR | {"path": "@timestamp", "name": "t"}]
    found = rows_in(opened(path, where={"kind": "view"}, fields=fields).batches())
    assert [(row.label, row.features) for row in found] == [
        (n % 2, {f"city=c{n}": 1, "n": n, "at.hour=23": 1, "t.hour=23": 1}) for n in range(100) if n % 50 > 40
    ]

    mixed = opened(path, fields=["city"])
    assert len(rows_in(mixed.batches())) == 100
    (warning,) = mixed.warnings()
    assert "kind is ping in 82%, view in 18%" in warning and "input.features.where" in warning
    with pytest.raises(UsageError, match=r"no rows of data that input\.features keeps; it skipped 100 lines"):
        opened(path, where={"kind": "veiw"})


def test_a_container_knows_its_records_types_and_no_file_has_headers(saved):
    union = [record("shop.View", n="long", label="int"), record("shop.Ping", n="long", label="int")]
    rows = [("shop.Ping" if n == 1 else "shop.View", {"n": n, "label": n % 2}) for n in range(1, 4)]
    where = {"@type": "shop.View", "@header.source": "web"}
    data = opened(saved(as_avro(rows, union)), where=where, fields=["n"])
    assert [row.features for row in rows_in(data.batches())] == [{"n": 2}, {"n": 3}]
    assert data.warnings() == ["The file does not keep @header.source, so where goes without it."]
    with pytest.raises(UsageError, match=r"no column .kind., which input\.features\.where names"):
        opened(saved("n,label\n1,0\n2,1\n"), where={"kind": "view"})


@pytest.mark.parametrize("mapping", [{}, {"fields": ["price"]}])
def test_debeziums_decimal_is_a_number(saved, mapping):
    schema = record("Row", price=record("VariableScaleDecimal", scale="int", value="bytes"), label="int")
    rows = [{"price": {"scale": 2, "value": bytes([4, 226 + 25 * n])}, "label": n} for n in (0, 1)]
    for content in as_avro(rows, schema), as_parquet(rows):
        found = rows_in(opened(saved(content), **mapping).batches())
        assert [row.features for row in found] == [{"price": 12.5}, {"price": 12.75}]
