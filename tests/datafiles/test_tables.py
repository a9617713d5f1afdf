import bz2
import csv
import gzip
import io
import lzma
import random
import re
import zipfile

import pyarrow
import pytest

from occfm_worker.datafiles.cells import cells_of
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.quoting import CsvSyntax
from occfm_worker.datafiles.reader import open_data
from occfm_worker.datafiles.readers import delimited
from occfm_worker.datafiles.readers.formats import find_reader
from occfm_worker.datafiles.source import FileBytes
from tests.support.data_files import Row, read, rows_in, rows_of_sales, sales, table_of

SALES = sales(200)
CLEAN = table_of(SALES)
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = str.maketrans(",.", ".,")


def zipped(*names):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return packed.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def with_labels(negative, positive):
    return table_of([record | {"clicked": (negative, positive)[record["clicked"]]} for record in SALES])


def with_prices(separator, spell):
    return table_of([record | {"price": spell(record["price"])} for record in SALES], separator)


def with_line(number, line):
    lines = CLEAN.split("\n")
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


SAVED_OTHERWISE = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "marks of joined files": "\ufeff" + with_line(100, "\ufeff"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(CLEAN[:500].encode()) + gzip.compress(CLEAN[500:].encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd in two frames": zstd(CLEAN[:500].encode()) + zstd(CLEAN[500:].encode()),
    "zip": zipped("sales.csv"),
    "tabs": table_of(SALES, "\t"),
    "pipes": table_of(SALES, "|"),
    "double colons": table_of(SALES, "::"),
    "padded": table_of(SALES, " , "),
    "aligned with spaces": table_of(
        SALES, "   ", lambda value: f'"{value}"' if " " in str(value) else str(value)
    ),
    "all quoted": table_of(SALES, ",", lambda value: f'"{value}"'),
    "quoted and padded": table_of(SALES, " , ", lambda value: f'"{value}"'),
    "decimal commas": with_prices(";", lambda price: str(price).replace(".", ",")),
    "quoted decimal commas": with_prices(",", lambda price: f'"{price}"'.replace(".", ",")),
    "thousands commas": with_prices(",", lambda price: f'"{price:,.2f}"'),
    "thousands points": with_prices(";", lambda price: f"{price:,.2f}".translate(GERMAN)),
    "thousands spaces": with_prices(
        ";", lambda price: f"{price:,.2f}".translate(GERMAN).replace(".", "\xa0")
    ),
    "as numpy saves": "# " + table_of(SALES, ",", lambda v: v if isinstance(v, str) else f"{v:.18e}"),
    "ids as floats": table_of([record | {"user_id": float(record["user_id"])} for record in SALES]),
    "title": "Sales, first quarter\n\n" + CLEAN,
    "padded title": "Sales,,,,,\nExported,2024-05-01,,,,\n,,,,,\n" + CLEAN,
    "groups above the header": "who,,what,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + table_of(SALES, ";"),
    "blank rows": with_line(150, "\n  \n,,,,,") + "\n\n",
    "comments": "# made by a script, today\n" + with_line(150, '# a "remark\n#7,Lyon,1,1,1,1\n#remark'),
    "padded with nuls": table_of(SALES, ",", lambda value: f"{value}\0" if value == "Lyon" else str(value)),
    "empty last cells in some rows": CLEAN.replace("1\n", "1,,\n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "empty last column in the rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "pandas index": table_of([{"": number} | record for number, record in enumerate(SALES)]),
    "reversed columns": table_of([dict(reversed(record.items())) for record in SALES]),
    "signed labels": with_labels("-1", "+1"),
    "labels 1 and 2": with_labels(1, 2),
    "labels as floats": with_labels(0.0, 1.0),
    "labels true and false": with_labels("False", "TRUE"),
    "labels yes and no": with_labels("no", "Yes"),
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_every_way_of_saving_gives_the_clean_rows(saved, small_blocks, way):
    assert read(saved(SAVED_OTHERWISE[way])) == rows_of_sales(SALES)


BROKEN = {
    "word among numbers": (
        with_line(190, "7,Lyon,cheap,1,1700000000,1"),
        "line 190: 'cheap' in column 'price'",
    ),
    "word in the first row": (
        with_line(2, "7,Lyon,cheap,1,1700000000,1"),
        "line 2: 'cheap' in column 'price'",
    ),
    "infinity": (with_line(190, "7,Lyon,inf,1,1700000000,1"), "line 190: 'inf' .* infinite"),
    "too large": (with_line(190, "7,Lyon,1e39,1,1700000000,1"), "line 190: '1e39' .* too large"),
    "other decimal mark": (with_line(190, '7,Lyon,"2,5",1,1700000000,1'), "line 190: '2,5' .* decimal point"),
    "short row": (with_line(190, "7,Lyon,1"), "line 190: the row has 3 cells, but the header has 6"),
    "long row": (with_line(190, "7,Lyon,2,5,1,1700000000,1"), "line 190: the row has 7 cells"),
    "third label": (with_line(190, "7,Lyon,1,1,1700000000,-1"), "line 190: '-1' .* third label"),
    "stray label early": (with_line(3, "7,Lyon,1,1,1700000000,11"), "line 3: '11' .* among labels 0 and 1"),
    "repeated header": (with_line(190, HEADER), "line 190: the header is repeated"),
    "header twice": (with_line(2, HEADER), "line 2: the header is repeated"),
    "cell beyond the header": (
        HEADER + "\n" + BODY.replace("\n", ",\n") + "7,Lyon,2,5,1,1700000000,1\n",
        "line 202: the row has 7 cells, but the header has 6",
    ),
    "open quote in the first row": (with_line(2, '7,"Lyon,1,1,1700000000,1'), "line 2: .* never closed"),
    "open quote in the header": (CLEAN.replace("clicked", '"clicked'), "line 1: .* quote is not closed"),
    "rows within a comment's quotes": (
        with_line(190, '#note,"a\n7,Lyon,1,1,1700000000,1\n#b"'),
        "line 190: the row has 2 cells",
    ),
    "two wrong rows": (
        HEADER + "\n" + "7,Lyon,2,5,1,1700000000,1\n7,Lyon\n" + BODY.replace("\n", ",\n"),
        "line 2: the row has 7 cells",
    ),
    "code fence": (f"```csv\n{CLEAN}```\n", "line 203: the row has 1 cell, .* remove '```'"),
    "ctrl-z": (CLEAN + "\x1a", r"line 202: the row has 1 cell, .* remove '\\x1a'"),
    "utf-16 without a mark": (CLEAN.encode("utf-16-be"), "UTF-16 with no byte-order mark, save it as UTF-8"),
    "another code page": (CLEAN.replace("Köln", "Zürich").encode("cp850"), "not text in .* save it as UTF-8"),
    "two encodings": (
        (CLEAN + BODY * 4).encode() + "7,Köln,1,1,1700000000,1\n".encode("cp1252"),
        "line 1002: .* not in the encoding of the lines above",
    ),
    "open quote": (
        with_line(190, '7,"Lyon,1,1,1700000000,1'),
        "line 190: a quote is opened and never closed",
    ),
    "text after a quote": (with_line(190, '7,"Ly"on,1,1,1700000000,1'), "line 190: text follows a closing"),
    "fraction among ids": (with_line(190, "7.5,Lyon,1,1,1700000000,1"), "line 190: '7.5' .* fraction"),
    "rounded id": (
        with_line(190, "1.23457E+14,Lyon,1,1,1700000000,1"),
        "line 190: .* spreadsheet has rounded",
    ),
    "time in another unit": (
        with_line(190, "7,Lyon,1,1,1700000000000,1"),
        "line 190: .* not a time in seconds",
    ),
    "units below the header": (with_line(2, ",,EUR,,s,"), "line 2: .* row of units"),
    "totals": (CLEAN + "Total,,900,80,,1\n", "line 202: 'Total' .* row of totals"),
    "units in cells": (with_prices(",", lambda price: f"${price}"), "line 2: .* number with a unit"),
    "comma of two meanings": ("x;label\n7;1\n1,234;0\n", "line 3: '1,234' .* 1234 or 1.234; .* --decimal"),
    "point of two meanings": ("x;label\n7;1\n1.234;0\n", "line 3: '1.234' .* 1.234 or 1234; .* --decimal"),
    "repeated name": ("x,x,label\n1,2,1\n", "line 1: 2 columns are named 'x'"),
    "empty": ("", "the file is empty"),
    "header only": (HEADER, "no rows of data"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-200], "gzip data is cut short"),
    "cut zstd": (zstd(CLEAN.encode())[:-200], "zstd data is cut short"),
    "zip of two": (zipped("a.csv", "b.csv"), r"holds 2 files \(a.csv, b.csv\)"),
    "workbook": (zipped("xl/workbook.xml", "b"), "save the sheet as CSV"),
    "web page": ("<!DOCTYPE html>\n<html>", "web page"),
    "binary": (bytes(range(128)) * 4, "neither text"),
    "binary of any bytes": (bytes(range(256)) * 4, "not text"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_fault_is_named_with_its_line(refusal, small_blocks, fault):
    content, expected = BROKEN[fault]
    assert re.search(expected, refusal(content))


def test_lines_are_counted_through_quoted_breaks_and_blanks(refusal):
    assert "line 7: 'x'" in refusal(
        '\r\nnote,age,label\r\n"a\r\nb",1,1\r\n\r\nc,2,0\r\nd,x,1\r\n', numeric=("age",)
    )


def test_empty_cells_and_words_for_nothing_are_absent(saved):
    content = "user,price,country,label\n1,,NA,1\n,NA,,0\nNULL,0,NZ,\n"
    assert read(saved(content)) == [
        Row(1, {"user=1": 1, "country=NA": 1}),
        Row(0, {}),
        Row(None, {"price": 0, "country=NZ": 1}),
    ]


def test_a_first_column_of_hashtags_is_data(saved):
    rows = read(saved("tag,label\n#a,1\n#b,0\n# remark\n#c,1\nd,0\n"))
    assert [list(row.features) for row in rows] == [["tag=#a"], ["tag=#b"], ["tag=#c"], ["tag=d"]]


@pytest.mark.parametrize("header", ["shop,price,label\n", ""])
@pytest.mark.parametrize("every", [1, 3, 150])
def test_a_line_that_begins_like_a_comment_is_a_row_if_it_has_every_column(
    saved, small_blocks, header, every
):
    shops = [f"{'# ' * (n % every == 0)}s{n % 7}" for n in range(200)]
    lines = [f"{shop},{n}.5,{n % 2}\n" for n, shop in enumerate(shops)]
    lines[100:100] = ["# shop, price, label\n", '# one,"two\n', "\n"]
    if every == 1 and not header:
        lines.insert(0, "s0,0.5,0\n")
        shops.insert(0, "s0")
    data = open_data(saved(header + "".join(lines)))
    found = [name for row in rows_in(data.batches()) for name in row.features if "=" in name]
    assert [name.partition("=")[2] for name in found] == shops
    assert data.skipped() == "3 lines (1 blank, 2 comment)"


def test_a_row_that_begins_with_a_hash_may_hold_quotes(saved):
    rows = read(saved('tag,note,label\na,b,0\n# 1,12" disc,1\n#2,"two\nlines",0\nc,d,1\n'))
    assert [list(row.features)[1] for row in rows[1:3]] == ['note=12" disc', "note=two\nlines"]


def test_a_header_keeps_its_letters_case(saved):
    assert read(saved("userId,Price,LABEL\n7,1.5,1\n8,2.5,0\n"))[0] == Row(1, {"userId=7": 1, "Price": 1.5})


def test_a_quote_is_a_plain_character_in_tab_separated_text_that_does_not_pair_them(saved):
    rows = read(saved('title\tlabel\n"Up" again\t1\n12" record\t0\n'))
    assert [list(row.features) for row in rows] == [['title="Up" again'], ['title=12" record']]


def test_a_file_can_be_read_twice_with_rising_progress_and_row_numbers(saved, small_blocks):
    data = open_data(saved(CLEAN + BODY * 4), DataOptions(order="file"))
    for _ in range(2):
        batches = list(data.batches())
        progress = [batch.progress for batch in batches]
        assert len(batches) > 3 and progress == sorted(progress) and progress[0] < 0.5 < progress[-1] == 1
        ids = [number for batch in batches for number in batch.events.ids.tolist()]
        assert ids == [b"%d" % number for number in range(1, 1001)]


def cells_read(path, **options):
    """Each row's line and cells, before any column has a role."""
    reader = find_reader(FileBytes(path), DataOptions(**options))
    return [
        (line, cells)
        for group in reader.row_groups()
        for line, *cells in zip(
            group.lines.tolist(), *(column.cells.texts() for column in group.columns.values()), strict=True
        )
    ]


@pytest.mark.parametrize("padding", ["", "  "])
@pytest.mark.parametrize("separator", [",", ";", "\t", "::", " ", "¦", "\x01"])
def test_cells_and_lines_are_read_as_the_csv_module_wrote_them(saved, small_blocks, separator, padding):
    draw = random.Random(1)
    text, expected = separator.join("abc") + "\n", []
    for row in range(600):
        # Some blocks have no quote, and are read by another path.
        letters = [*'ab,;\t"\n é#\0', separator] if row // 100 % 2 == 0 else "abé#\0"
        cells = ["x" + "".join(draw.choices(letters, k=draw.randrange(6))) + "y" for _ in range(3)]
        spelt = []
        for cell in cells:
            written = io.StringIO()
            needs_quotes = separator in cell or "\t" in cell
            csv.writer(written, quoting=csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL).writerow([cell])
            spelt.append(padding + written.getvalue().removesuffix("\r\n") + padding)
        expected.append((text.count("\n") + 1, cells))
        text += separator.join(spelt) + draw.choice(["\n", "\n", "\n\n", "\n \n", '\n# a,"b\n'])
    assert cells_read(saved(text), separator=separator, header=1) == expected


@pytest.mark.parametrize("separator", [",", "\t", "::", " "])
def test_any_line_is_read_as_the_head_was_or_is_refused_by_its_number(saved, separator):
    draw, syntax = random.Random(3), CsvSyntax(separator)
    above = f"a{separator}b\n" + f'"{"c" * 200}"{separator}d\n' * 250
    outcomes = set()
    for _ in range(50):
        line = "".join(draw.choices(["a", "é", '"', " ", "\t", "\0", separator], [4, 1, 2, 1, 1, 1, 2], k=5))
        cells = syntax.cells(line)
        try:
            found = cells_read(saved(f"{above}{line}\n"), separator=separator, header=1)[250:]
        except BadDataError as fault:
            assert fault.line == 252
            assert syntax.is_misquoted(line) or len(cells) < 2 or any(cells[2:])
            outcomes.add("refused")
        else:
            assert found == ([(252, cells[:2])] if any(cells) else [])
            assert not any(cells[2:]) and not syntax.is_misquoted(line)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_columns_are_arrays_of_the_one_type_that_kernels_are_compiled_for(saved):
    (group,) = find_reader(FileBytes(saved("a,b,label\nx,,1\ny,,0\n")), DataOptions()).row_groups()
    assert all(array.flags.carray for column in group.columns.values() for array in column.cells)


def test_a_repeated_header_is_no_row_even_if_any_text_would_do(refusal):
    content = "city,sold\n" + "Lyon,won\nKöln,lost\n" * 20
    assert "line 42: the header is repeated" in refusal(content * 2, label="sold", positive="won")


def test_an_open_quote_is_refused_before_it_fills_the_memory(refusal, small_blocks, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_RECORD_BYTES", 5000)
    cut_short = gzip.compress((with_line(190, '7,"Lyon') + BODY * 200).encode())[:-8]
    assert "line 190: a quote is opened and never closed" in refusal(cut_short)


def test_an_endless_line_is_refused(refusal, small_blocks, monkeypatch):
    monkeypatch.setattr("occfm_worker.datafiles.text.MAX_RECORD_BYTES", 1 << 20)
    assert "line 202: the line is longer than 1 MB" in refusal(CLEAN + "7" * (2 << 20))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("plain_rows", [1, 30_000], ids=["short", "late"])
def test_the_first_accent_may_come_at_any_place(saved, small_blocks, encoding, plain_rows):
    content = "city,label\n" + "Lyon,0\n" * plain_rows + "l’Isère,1\n"
    assert cells_read(saved(content.encode(encoding)))[-1] == (plain_rows + 2, ["l’Isère", "1"])


def test_numbers_are_parsed_as_python_does():
    draw = random.Random(2)
    numbers = [draw.uniform(-1, 1) * 10 ** draw.randint(-30, 30) for _ in range(2000)]
    short = [f"{draw.uniform(-1000, 1000):.{draw.randrange(10)}f}" for _ in range(2000)] + [
        "+.5",
        "5.",
        "1E3",
    ]
    assert cells_of(short).numbers().tolist() == list(map(float, short))
    assert cells_of(map(repr, numbers)).numbers() == pytest.approx(numbers, rel=1e-15, abs=0)
    not_numbers = cells_of(["", "-", ".", "1e", "e5", "1.2.3", "1x", "--1", "12e45678", "0x10"]).numbers()
    assert (not_numbers != not_numbers).all()
