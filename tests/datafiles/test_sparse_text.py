import io
import random
import re

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from occfm_worker.datafiles.reader import open_data
from occfm_worker.errors import UsageError
from tests.support.data_files import Row, read, rows_in


def test_libsvm_as_scikit_learn_writes_it(saved, small_blocks):
    draw = np.random.default_rng(0)
    matrix = (draw.normal(size=(200, 30)) * (draw.random((200, 30)) < 0.1)).astype(np.float32)
    labels, written = draw.normal(size=200).round(3), io.BytesIO()
    dump_svmlight_file(matrix, labels, written, comment="generated", query_id=np.arange(200))
    rows = read(saved(written.getvalue()))
    assert [row.label for row in rows] == pytest.approx(labels.tolist(), rel=1e-15)
    assert [row.features for row in rows] == [{str(i): row[i] for i in np.flatnonzero(row)} for row in matrix]


@pytest.mark.parametrize("line", ["1 2:nan 3:2 4:-NaN", "1 0:2:nan 0:3:2 1:4:NAN", "1 | 2:nan 3:2 x:NaN"])
def test_nan_is_an_absent_value(saved, line):
    assert read(saved(line)) == [Row(1, {"3": 2})]


def test_libsvm_as_people_type_it(saved):
    content = (
        "\ufeff# clicks\r\n+1\t7:1  3:-2.5e-1 9:0 # first\r\n\r\n  -1\r\n-1 4611686018427387903:1 7:1 7:2"
    )
    assert read(saved(content)) == [
        Row(1, {"7": 1, "3": -0.25}),
        Row(0, {}),
        Row(0, {str(2**62 - 1): 1, "7": 3}),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 3:1 4", "'4' is not index:value"),
        ("3:1 4:1", "label is missing"),
        ("1 3:0,5", "the value in '3:0,5'"),
        ("1 3:nano", "the value in '3:nano'"),
        ("1 3:", "the value in '3:'"),
        ("1 -3:1", "the index in '-3:1'"),
        ("1 4611686018427387904:1", "the index in"),
        ("1 0:3:1", "libffm"),
        ("1,2 3:1", "'1,2' in column 'label'"),
    ],
)
def test_a_libsvm_fault_deep_in_the_file(refusal, small_blocks, line, cause):
    assert re.search(f"line 601: .*{cause}", refusal("1 3:1\n0 4:1\n" * 300 + line))


def test_vowpal_wabbit_text(saved):
    content = (
        "1 |user u1 |item i7 price:2.5\n"
        "# a comment\n"
        "-1 3 'tag |words:2 the cat the:0.5 none:0\n"
        "-1 tag| 12 13:4 colour|a b\n"
        "'unlabelled |user u1\n"
        "1|user #1\n"
    )
    assert read(saved(content)) == [
        Row(1, {"user^u1": 1, "item^i7": 1, "item^price": 2.5}),
        Row(0, {"words^the": 3, "words^cat": 2}, weight=3),
        Row(0, {"12": 1, "13": 4, "colour": 1, "a^b": 1}),
        Row(None, {"user^u1": 1}),
        Row(None, {"user^#1": 1}),
    ]


VW_FORMS = [
    "1 | :0.5 :0 :1.25 a :3 |n :2 :4",
    "-1 |f shop:s7 ad:a_1 |g shop:s7",
    "1 2 0.5 'tag |a b",
    "tag|a b",
    "17|a b",
    "-1 17|a " + ":1 " * 12,
]


def test_the_rarer_forms_of_vowpal_wabbit(saved):
    assert read(saved("\n".join(VW_FORMS))) == [
        Row(1, {"0": 0.5, "2": 1.25, "a": 1, "3": 3, "n^0": 2, "n^1": 4}),
        Row(0, {"f^shop=s7": 1, "f^ad=a_1": 1, "g^shop=s7": 1}),
        Row(1, {"a^b": 1, "base_score": 0.5}, weight=2),
        Row(None, {"a^b": 1}),
        Row(None, {"a^b": 1}),
        Row(0, {f"a^{n}": 1 for n in range(12)}),
    ]


def test_a_number_that_touches_the_bar_is_the_label_where_there_is_no_other(saved):
    assert [row.label for row in read(saved("1|a b c\n-1|a d e\n"))] == [1, 0]


def test_libffm_gives_the_rows_of_libsvm(saved):
    assert read(saved("1 0:14:1 1:37:1 2:40:-3.5\n0 0:15:1\n")) == read(
        saved("1 14:1 37:1 40:-3.5\n0 15:1\n")
    )


@pytest.mark.parametrize(
    "content",
    [
        "timestamp,user,clicked\n" + "2025-03-10 08:00:00,u1,0\n2025-03-10 08:01:00,u2,1\n" * 9,
        "timestamp;user;clicked\n" + "10.03.2025 08:00;u1;0\n13.03.2025 08:01;u2;1\n" * 9,
        "timestamp|city|clicked\n" + "2025-03-10 08:00:00|New York|0\n2025-03-10 08:01:00|Le Mans|1\n" * 9,
        "2025-03-10 08:00:00,u1,0\n2025-03-10 08:01:00,u2,1\n" * 9,
        "2025-03-10 08:00:00,Toy Story|x y,0\n2025-03-10 08:01:00,Heat|x y,1\n" * 9,
        "u1\t08:00:00\t09:30:00\t0\nu2\t08:10:00\t09:45:00\t1\n" * 9,
        "label\tuser\tgenres\n" + "0\t5\tFilm noir|Crime drama\n1\t6\tWar|Crime drama\n" * 9,
        "{3F2504E0-4F89},a,0\n{3F2504E0-4F8A},b,1\n" * 9,
    ],
)
def test_a_table_whose_lines_begin_like_another_format(saved, content):
    assert [row.label for row in read(saved(content), order="file")] == [0, 1] * 9


@pytest.mark.parametrize("content", ["a 1:x\nb 2:y\n", "1 0:1:x\n0 0:2:y\n", "1 |a b:1x\n", "{a} b\n"])
def test_a_guess_that_fails_names_the_flag(refusal, content):
    assert "give --format" in refusal(content)


@pytest.mark.parametrize("entry", ["3:1", "0:3:1:1", "a:3:1", "0:3:x", "0::1"])
def test_a_libffm_fault_deep_in_the_file(refusal, small_blocks, entry):
    assert re.search(f"line 601: .*'{entry}'", refusal("1 0:3:1\n0 0:4:1\n" * 300 + f"1 {entry}"))


@pytest.mark.parametrize("row", ["1 3:1", "1 0:3:1", "1 |a b", '{"a": "x", "label": 1}'])
def test_skipped_lines_are_counted(saved, small_blocks, row):
    data = open_data(saved("# made today\n" + f"{row}\n" * 300 + f" \n\n{row.replace('1', '0', 1)}\n"))
    assert (len(rows_in(data.batches())), data.skipped()) == (301, "3 lines (2 blank, 1 comment)")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 a b c", "has no |"),
        ("1 |a b:1,5", "the value in 'b:1,5'"),
        ("1 |a b:Inf", "the value in 'b:Inf'"),
        ("1 2 0.5 7 |a b", "'7' follows the label, the weight and the base"),
        ("1 2 x |a b", "'x' in column 'base_score'"),
        ("1 -2 |a b", "is negative"),
        ("1:0.5 |a b", "is not a number"),
    ],
)
def test_a_vowpal_wabbit_fault_deep_in_the_file(refusal, small_blocks, line, cause):
    message = refusal("1 |a b\n-1 |a c\n" * 300 + line)
    assert "line 601: " in message and cause in message


@pytest.mark.parametrize(
    ("form", "sound"),
    [
        ("libsvm", "1 3:1 qid:2 5:0.5 # c\n0 4:1e3\n"),
        ("libffm", "1 0:3:1 1:5:0.5\n0 0:4:1e3\n"),
        ("vw", "1 2 't|a:2 b c:3 :1 d:e | 4\n0 |a d\n"),
        (None, 'a,"b b",time,label\n"x""y",1.5,2024-01-31,1\n#c\nz,2,2024-02-01,0\n'),
        (None, "1::2::3::900000000\n4::5::1::900000001\n"),
        (None, '{"a":["x"],"b":{"c":1.5},"indices":[1],"values":[2],"label":1}\n{"a":[],"label":0}\n'),
    ],
)
def test_damaged_text_is_read_or_refused_but_never_crashes(saved, form, sound):
    draw, outcomes = random.Random(0), set()
    for _ in range(80):
        damaged = bytearray(sound.encode())
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(damaged))
            damaged[at : at + draw.randint(0, 3)] = draw.choices(
                b"\n\r\t ,;:|#\"'.-e09[]{}\0\xff", k=draw.randint(0, 2)
            )
        try:
            outcomes.add(bool(read(saved(bytes(damaged)), format=form)))
        except UsageError:
            outcomes.add(False)
    assert outcomes == {True, False}
