import re

import numpy as np
import pytest

from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.reader import open_data
from tests.support.data_files import Row, read, sales, table_of

SALES = table_of(sales())
NOON_MS = 1_706_702_400_000  # 31 January 2024, 12:00 UTC


def roles(path, **options):
    return dict(
        line.strip().split(": ", 1) for line in open_data(path, DataOptions(**options)).describe()[1:]
    )


def test_the_description_names_the_format_and_every_role(saved):
    assert open_data(saved("Sales\n" + SALES)).describe() == [
        "data: a table separated by commas, header on line 2",
        "  label: clicked (classification)",
        "  time: timestamp (seconds)",
        "  numeric: price, views",
        "  categorical: user_id, city",
    ]


def test_flags_override_roles_by_name_in_any_case_by_number_and_by_range(saved):
    found = roles(
        saved(SALES), label="PRICE", numeric=("1",), categorical=("views,6",), ignore=("2-2", "timestamp")
    )
    assert found == {
        "label": "price (regression)",
        "numeric": "user_id",
        "categorical": "views, clicked",
        "ignored": "city, timestamp",
    }


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (SALES, {"label": "sold"}, "--label names 'sold', but the columns are user_id, city"),
        (SALES, {"label": "7"}, "--label names '7'"),
        (SALES, {"label": "price", "ignore": ("price",)}, "named in both --label and --ignore"),
        (SALES, {"label": "views", "task": "classification"}, "use --task regression"),
        (SALES, {"label": "city"}, "line 2: .*--positive"),
        (SALES, {"positive": "sold"}, "no label is 'sold'"),
        (SALES, {"ignore": ("1-4",)}, "no column is left"),
        (SALES, {"incumbent": "price"}, "line 2: .* not a probability"),
        (SALES, {"time_format": "weeks"}, "--time-format must be"),
        ("a,b\nx,1\ny,0\n", {}, "name the label's column with --label: one of a, b"),
        ("clk,a,Churn,is_fraud\n1,x,0,1\n0,y,1,0\n", {}, "may be 'clk' or 'Churn' or 'is_fraud'"),
        ("label,target,a\n1,0,x\n0,1,y\n", {}, "may be 'label' or 'target'"),
        ("0,5.5,7.5,2.5,1\n1,6.5,8.5,3.5,0\n", {}, "not clear which column is the label"),
        ("w,a,label\n1,x,1\n-2,y,0\n", {"weight": "w"}, "line 3: '-2' .* negative"),
        ("a,label\nx,1\ny,0\n", {"order": "time"}, "needs a column of times"),
        ("a,time,label\nx,5,1\ny,,0\n", {"order": "time"}, "line 3: .* no time to sort by"),
        ("a,date,label\nx,01/02/2024,1\ny,03/04/2024,0\n", {}, "line 2: .* day or the month first"),
    ],
)
def test_what_cannot_be_decided_names_the_flag(refusal, content, options, expected):
    assert re.search(expected, refusal(content, **options))


def test_whole_numbers_are_both_numbers_and_categories_unless_something_shows_which(saved):
    random = np.random.default_rng(0)
    columns = {
        "a": random.integers(1, 900, 3000),
        "b": random.choice(random.integers(2 * 10**7, 10**8, 300), 3000),
        "c": [f"{code:05}" for code in random.integers(0, 15, 3000)],
        "d": random.lognormal(2, 1.5, 3000).astype(int),
        "e": random.normal(45, 8, 3000).astype(int),
        "f": random.integers(-50, 50, 3000),
        "g": random.choice([0, 3, 9, 14, 240, 500], 3000, p=[0.1, 0.2, 0.4, 0.1, 0.1, 0.1]),
        "h": random.zipf(1.5, 3000) % 1000 + 1,
        "wait_time": random.integers(0, 300, 3000),
        "vendorId": random.geometric(0.1, 3000),
        "id": random.permutation(3000),
        "label": random.integers(2, size=3000),
    }
    records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    found = roles(saved(table_of(records)))
    assert (found["categorical"], found["numeric"]) == ("b, c, vendorId", "d, f, wait_time")
    assert (found["numeric and categorical"], found["ignored"]) == ("a, e, g, h", "id")
    features = read(saved(table_of(records)))[0].features
    assert (features["a"], features[f"a={columns['a'][0]}"]) == (columns["a"][0], 1)


def generated(names, header=True):
    """A table in which `price` explains the outcome, whether that is `amount` or has two classes."""
    random = np.random.default_rng(0)
    price = random.normal(size=400).round(2)
    kinds = {
        "price": price,
        "amount": (2 * price + random.normal(size=400)).round(2),
        "outcome": (2 * price + random.normal(size=400) > 0).astype(int),
        "real": random.normal(size=400).round(2),
        "other": random.normal(size=400).round(2),
        "flag": random.integers(2, size=400),
        "stars": random.integers(1, 6, 400),
        "text": random.choice(list("pqr"), 400),
    }
    named = [name.partition("=") for name in names.split()]
    lines = [[name for name, _, _ in named]] * header + [
        *zip(*(kinds[k or n] for n, _, k in named), strict=True)
    ]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


@pytest.mark.parametrize(
    ("columns", "header", "label"),
    [
        ("amount text price flag", False, None),
        ("amount real price flag", False, None),
        ("flag real price amount", False, None),
        ("stars text text real flag", False, None),
        ("real price other outcome", False, None),
        ("outcome price text text real", False, None),
        ("outcome price real text", False, "column1"),
        ("text real real flag", False, "column4"),
        ("text won=outcome x=price y=real", True, None),
        ("x=price y=real text amount", True, None),
        ("y=amount text price bought=flag", True, None),
        ("text rating=stars price won=outcome", True, None),
        ("text class=stars survived=outcome price", True, None),
        ("text rating=stars clicked=outcome", True, None),
        ("text clicked=flag retention_label=outcome", True, None),
        ("text default=flag price", True, None),
        ("text default=flag price y=outcome", True, "y"),
        ("class=text churned=outcome price flag", True, "churned"),
        ("purchase_value=price record_label=text prev_click=flag class=outcome", True, "class"),
        ("x=price y=amount", True, "y"),
        ("flag text price y=amount", True, "y"),
        ("flag x=price y=outcome", True, "y"),
        ("text flag rating=stars price", True, "rating"),
        ("bought=flag label=amount price", True, "label"),
    ],
)
def test_a_label_is_guessed_only_where_no_other_column_is_as_plausible(
    saved, refusal, columns, header, label
):
    if label:
        assert roles(saved(generated(columns, header)))["label"].split()[0] == label
    else:
        assert "--label" in refusal(generated(columns, header))


@pytest.mark.parametrize(
    "name",
    [
        "Churn",
        "EVENT_LABEL",
        "clk",
        "is_fraud",
        "isFraud",
        "ISFRAUD",
        "rating:float",
        "Churn (Y/N)",
        "churn_flag",
        "default",
    ],
)
def test_usual_names_of_labels(saved, name):
    assert read(saved(f"user_id:token,{name}\n7,1\n8,0\n")) == [
        Row(1, {"user_id:token=7": 1}),
        Row(0, {"user_id:token=8": 1}),
    ]


@pytest.mark.parametrize(
    ("name", "number", "word", "is_code"),
    [
        ("StockCode", "7{}", "85123A", True),
        ("InvoiceNo", "5363{}", "C536379", True),
        ("diag_1", "2{}.01", "V45", True),
        ("route", "1{}", "POST", True),
        ("price", "1{}", "unknown", False),
        ("reading", "{}.5", "unknown", False),
    ],
)
def test_codes_that_mostly_look_like_numbers(saved, refusal, name, number, word, is_code):
    cells = [word if row % 50 == 7 else number.format(row % 90) for row in range(400)]
    content = table_of([{name: cell, "label": row % 2} for row, cell in enumerate(cells)])
    if is_code:
        assert [row.features for row in read(saved(content))] == [{f"{name}={cell}": 1} for cell in cells]
    else:
        assert f"line 9: '{word}'" in refusal(content)


@pytest.mark.parametrize(
    ("columns", "time", "label_time"),
    [
        ("EVENT_TIMESTAMP=early LABEL_TIMESTAMP=late EVENT_LABEL", "EVENT_TIMESTAMP", "LABEL_TIMESTAMP"),
        ("cancellation_date=gaps booked_on=early is_canceled", "booked_on", "cancellation_date"),
        ("click_time=early attributed_time=gaps is_attributed", "click_time", "attributed_time"),
        ("click_time=early converted_at=gaps label", "click_time", "converted_at"),
        ("timestamp=late purchase_date=early label", "timestamp", None),
        ("timestamp=early shipped_at=late label", "timestamp", None),
        ("rating_date=early rating", "rating_date", None),
        ("birth_date=mixed churn_date=gaps churn", None, None),
        ("birth_date=mixed order_date=mixed label", "order_date", None),
        ("signup_date=early churn", "signup_date", None),
        ("time=clock date=early label", "date", None),
        ("order_ts=unix label", "order_ts", None),
    ],
)
def test_the_times_of_events_and_of_labels_are_found_by_name(saved, columns, time, label_time):
    days = np.datetime64("2024-01-01") + np.arange(40)
    labels = np.arange(40) % 2
    kinds = {
        "early": days,
        "late": days + 3,
        "gaps": np.where(labels, (days + 3).astype(str), ""),
        "mixed": np.random.default_rng(0).permutation(days),
        "clock": 100 + np.arange(40),
        "unix": days.astype("datetime64[s]").astype(int),
        "": labels,
    }
    values = {name: kinds[kind] for name, _, kind in (each.partition("=") for each in columns.split())}
    records = [{"shop": "a"} | {name: each[row] for name, each in values.items()} for row in range(40)]
    found = roles(saved(table_of(records)))
    assert [found[role].split()[0] if role in found else None for role in ("time", "label-time")] == [
        time,
        label_time,
    ]


@pytest.mark.parametrize(
    ("values", "role"),
    [
        (lambda random: random.exponential(10, 300).round(1), "numeric"),
        (lambda random: random.integers(25_000, 70_000, 300), "numeric"),
        (lambda random: np.sort(random.exponential(10, 300)), "time"),
        (lambda random: random.integers(1.6e9, 1.7e9, 300), "time"),
        (lambda random: random.integers(2014102100, 2014102124, 300), "time"),
    ],
)
def test_a_column_called_time_is_the_clock_only_if_it_looks_like_one(saved, values, role):
    records = [{"a": "x", "time": v, "label": n % 2} for n, v in enumerate(values(np.random.default_rng(0)))]
    assert roles(saved(table_of(records)))[role].startswith("time")


@pytest.mark.parametrize(
    ("usual", "never"),
    [
        ("2024-01-31 12:00:00", "9999-12-31 23:59:59"),
        ("2024-01-31 12:00:00", "0001-01-01 00:00:00"),
        ("1706702400", "253402300799"),
        ("1706702400000", str(2**63 - 1)),
        ("2024013112", "9999123123"),
    ],
)
def test_a_time_that_stands_for_never_is_none(saved, usual, never):
    lines = [f"a,{usual},{usual},1", f"b,{never},{usual},0", f"c,{usual},{never},1"] * 2
    rows = read(saved("\n".join(["x,time,known,label", *lines])), label_time="known")
    assert [(row.time_ms, row.label) for row in rows] == [(NOON_MS, label) for label in (1, 0, None) * 2]


@pytest.mark.parametrize("separator", ["\t", "::", ",", " "])
def test_ratings_without_a_header(saved, separator):
    content = "1 50 4 900000000\n1 7 2.5 900000060\n2 50 5 900000030\n".replace(" ", separator)
    assert read(saved(content))[-1] == Row(2.5, {"user=1": 1, "item=7": 1}, 900_000_060_000)


def test_columns_that_give_the_label_away_by_their_nature_are_no_features(saved):
    content = ",shop,nonclk,clk_time,clk\n7,a,0,5,1\n2,b,1,,0\n9,a,0,8,1\n"
    assert roles(saved(content))["ignored"] == "column1, nonclk, clk_time"


def test_a_header_that_looks_like_data_is_found_by_the_labels_name(saved):
    assert read(saved("a,b,y\ng,p,0.25\ne,p,0.75\n"))[0] == Row(0.25, {"a=g": 1, "b=p": 1})
    assert read(saved("1,2,sold\n5.5,6.5,1\n7.5,8.5,0\n"), label="Sold")[0] == Row(1, {"1": 5.5, "2": 6.5})


def test_a_nearly_empty_first_row_is_not_a_title(saved):
    assert len(read(saved("1,,,,a\n0,1.5,2.5,3.5,b\n1,2.5,1.5,0.5,c\n"))) == 3


def test_a_header_of_numbers_is_found_with_a_flag(saved):
    assert read(saved("note\n2023,2024\n5.5,1\n6.5,0\n"), header=2, label="2024")[0] == Row(1, {"2023": 5.5})


@pytest.mark.parametrize(("other", "first_label"), [(2, 0), (0, 1), (-1, 1)])
def test_a_file_sorted_by_label_is_read_on_until_the_other_label(saved, small_blocks, other, first_label):
    rows = read(saved("a,label\n" + "x,1\n" * 1000 + f"y,{other}\n" * 3))
    assert [row.label for row in rows] == [first_label] * 1000 + [1 - first_label] * 3


def test_an_id_with_a_point_keeps_more_digits_than_a_float_does(saved):
    assert read(saved("user_id,label\n9007199254740993.0,1\n"))[0].features == {"user_id=9007199254740993": 1}


def test_ratings_that_are_sorted_are_not_taken_for_two_classes(saved, small_blocks):
    ratings = np.repeat([1, 2, 3, 4, 5], 495).tolist()
    rows = read(saved("a,rating\n" + "".join(f"x,{rating}\n" for rating in ratings)), order="file")
    assert [row.label for row in rows] == ratings


def test_labels_follow_the_task_that_is_given(saved):
    assert [row.label for row in read(saved("a,y\nx,1\nx,2\n"), task="regression")] == [1, 2]
    assert [row.label for row in read(saved("a,y\nx,0.25\nx,1\n"), task="classification")] == [0.25, 1]
    assert [row.label for row in read(saved("a,y\nx,>50K\nx,low\nx,\n"), positive=">50k")] == [1, 0, None]


def test_a_column_that_starts_empty_gets_its_role_later(saved, small_blocks):
    rows = read(saved("a,b,label\n" + "x,,1\nx,,0\n" * 500 + "x,2.5,1\n"))
    assert rows[-1].features == {"a=x": 1, "b": 2.5}


def test_a_boolean_feature_is_one_category_in_any_case(saved):
    rows = read(saved("new,label\nTRUE,1\nTrue,0\nfalse,1\n"))
    assert [list(row.features) for row in rows] == [["new=true"], ["new=true"], ["new=false"]]
    assert [list(row.features) for row in read(saved("new,label\nY,1\nN,0\n"))] == [["new=Y"], ["new=N"]]


def test_a_column_named_weight_is_a_feature_unless_a_flag_says_otherwise(saved):
    path = saved("weight,old,x,label\n70,0.5,a,1\n80,0.25,b,0\n")
    assert read(path)[0] == Row(1, {"weight": 70, "old": 0.5, "x=a": 1})
    (batch,) = open_data(path, DataOptions(weight="weight", incumbent="old")).batches()
    assert (batch.events.weight.tolist(), batch.events.incumbent.tolist()) == ([70, 80], [0.5, 0.25])
    assert list(batch.names(0).values()) == ["x=a"]


@pytest.mark.parametrize(
    ("spelt", "given"),
    [
        ("1706702400", None),
        ("1706702400000", None),
        ("1706702400000000000", None),
        ("45322.5", None),
        ("20240131120000", None),
        ("202401311200", None),
        ("2024013112", None),
        ("24013112", None),
        ("2024-01-31 12:00:00", None),
        ("2024-01-31T13:00:00+01:00", None),
        ("2024-01-31 12:00:00 UTC", None),
        ("31.01.2024 12:00", None),
        ("1/31/2024 12:00:00 PM", None),
        ("31 Jan 2024 12:00", None),
        ("31/01/24 12:00", "day-first"),
        ("24013112", "%y%m%d%H"),
    ],
)
def test_times_in_any_usual_spelling(saved, spelt, given):
    rows = read(saved(f"x,time,label\na,{spelt},1\nb,,0\n"), time_format=given)
    assert [row.time_ms for row in rows] == [NOON_MS, NOON_MS]


@pytest.mark.parametrize(
    ("name", "rows", "task", "numeric", "categorical"),
    [
        ("ml-100k.tsv", 100_000, "regression", 0, 2),
        ("ml-1m-half.dat.gz", 487_650, "regression", 0, 2),
        ("criteo-10k.tsv.gz", 10_000, "classification", 13, 26),
        ("frappe.libfm.gz", 86_582, "classification", 0, 0),
        ("ijcnn1.libsvm.bz2", 49_990, "classification", 0, 0),
        ("a9a.libsvm.gz", 32_561, "classification", 0, 0),
    ],
)
def test_public_data_sets_need_no_flags(data_folder, name, rows, task, numeric, categorical):
    data, found = open_data(data_folder / name), roles(data_folder / name)
    labels = np.concatenate([batch.events.label for batch in data.batches()])
    assert (len(labels), data.task) == (rows, task)
    assert set(labels) == ({1, 2, 3, 4, 5} if task == "regression" else {0, 1})
    numbers = f"{found.get('numeric', '')} {found.get('numeric and categorical', '')}"
    assert [len(names.split()) for names in (numbers, found.get("categorical", ""))] == [numeric, categorical]


def test_free_text_is_detected_and_split_into_words_unless_a_flag_says_otherwise(saved):
    rows = [f'"Warm boots, size {n}!",New York City,{n % 2}' for n in range(40)]
    path = saved("\n".join(["title,city,label", *rows]))
    assert roles(path).items() >= {"text": "title", "categorical": "city"}.items()
    words = {f"title={word}": 1 for word in ("warm", "boots", "size", "0")}
    assert read(path)[0].features == words | {"city=New York City": 1}
    assert (
        roles(path, categorical=("title",), text=("city",)).items()
        >= {"text": "city", "categorical": "title"}.items()
    )
