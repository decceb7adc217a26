import datetime
import decimal
import json
import tempfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from subflows import UsageError
from subflows.cli.tables import delimited
from subflows.cli.tables.formats import check_out, read_table, write_table
from subflows.cli.tables.results import Results
from subflows.cli.tables.table import Layout
from subflows.core.results import Result

CLEAN = [{"id": "007", "message": "Crème, again"}, {"id": "1.10", "message": None}, {"id": "3", "message": "a\n b"}]
BODY = '007,"Crème, again"\n1.10,\n3,"a\n b"\n'
DAY = datetime.date(2026, 11, 2)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="t.csv", **layout):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path(name), Layout(**layout))


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return book


def written(table, name, *outputs):
    with tempfile.TemporaryFile() as waiting:
        results = Results(table, len(outputs), waiting)
        for row, output in reversed(list(enumerate(outputs))):
            results.add(row, Result("row", "row", "completed", output))
        write_table(Path(name), results)
    return Path(name)


@pytest.mark.parametrize(
    "content",
    [
        "id,message\n" + BODY,
        ("id,message\n" + BODY).encode("utf-8-sig"),
        ("id,message\n" + BODY).encode("utf-16"),
        "Tickets of May\n\nid,message\n" + BODY,
        "Tickets,\nid,message\n" + BODY,
        "\n id , message \r\n,\r\n  \r\n" + BODY + ",\n",
        'id;message;\r007; Crème, again ;\r1.10;;\r3;"a\n b";',
        'sep=|\nid|message\n007|Crème, again\n1.10|\n3|"a\n b"',
        'id\tmessage\n007\tCrème, again\n1.10\t\n3\t"a\n b"',
        'id, message\n007, "Crème, again"\n1.10, \n3, "a\n b"',
        "id,message\n" + BODY + "Total,11.1\n",
    ],
)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(content):
    table = read(content)
    assert (len(table), list(table), list(table)) == (3, CLEAN, CLEAN)


@pytest.mark.parametrize(
    ("content", "columns", "count"),
    [
        (",message\n0,a\n1,b\n", ["", "message"], 2),
        (",a,b\n\n0,x,y\n\n1,x,y\n", ["", "a", "b"], 2),
        ("url\na\nb;c\nd\ne|f\n", ["url"], 4),
        ("By,Ann\nOn,Monday\n\na,b,c\n1,2,3\n", ["a", "b", "c"], 1),
        ("id;sum\n1;1,5\n2;2,5\n3;3,5\n", ["id", "sum"], 3),
        ("id;sum, net\n1;1,5\n", ["id", "sum, net"], 1),
        ("a,b\n", ["a", "b"], 0),
    ],
)
def test_no_row_of_data_is_taken_for_the_header(content, columns, count):
    table = read(content)
    assert (table.columns, len(table)) == (columns, count)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'id,message\n1,"a\nb"\n2,"It hums.\n3,It leaks.\n', "line 4: a cell starts with a quote"),
        ("t.csv", 'id,message\n1,"It hums.\n2,"It leaks."\n', "line 2: a cell starts with a quote"),
        ("t.csv", "id,message\n1,a,b\n2,c\n3,d\n", "line 2: the number of cells is 3, .* in line 1, is 2"),
        ("t.csv", "id;message\n1;a\n2\n", "line 3: the number of cells is 1"),
        ("t.csv", "message\nWell, no\nYes, please\n", "line 2: .* Put quotes"),
        ("t.csv", "id,note,note \n1,a,b\n", "line 1: two columns are named 'note'"),
        ("t.csv", "Who,,What\nid,name,message\n1,a,b\n", "line 2: 'name' is in column 2, .* --header-row"),
        ("t.csv", b"id,price\n1,\xa35\n", "line 2.*--encoding cp1252"),
        ("t.csv", "id\né\n".encode() + b"a\n" * 140_000 + b"\xe9\n", "line 140003: .* encoding, utf-8, lacks"),
        ("t.csv", "", "is empty"),
        ("t.csv", ",\n", "no column names"),
        ("t.jsonl", '{"a": 1}\n\n{"a": \n', "line 3: it is not JSON"),
        ("t.jsonl", '[{"a": 1}]', "line 1: .* is not an object"),
        ("t.jsonl", '{"a": 1, "a": 2}', "line 1: .* the key 'a' twice"),
        ("t.parquet", "id\n1\n", "can't be read as Parquet"),
        ("t.xlsx", "id\n1\n", "can't be read as a workbook"),
        ("t.xls", "", "Use one of: .csv"),
        ("t.csv", None, "can't read t.csv"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_line(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(content, name)


def test_what_is_in_doubt_can_be_said():
    assert list(read(b"id,price\n1,\xa35\n", encoding="cp1252")) == [{"id": "1", "price": "£5"}]
    assert read("Who,,What\nid,name,message\n1,a,b\n", header_row=2).columns == ["id", "name", "message"]


def test_a_page_in_a_cell_does_not_decide_the_encoding():
    page = "<html><meta charset='iso-8859-1'>Crème</html>"
    assert list(read(f"page\n{page}\n")) == [{"page": page}]


def test_a_column_is_found_in_any_case_unless_two_fit():
    (row,) = read(" Message,a b,A B\nx,1,2\n")
    assert (row["message"], row.get("MESSAGE"), "message" in row) == ("x", "x", True)
    assert (row["A B"], row.get("A b"), "other" in row) == ("2", None, False)


def test_a_workbooks_sheet_is_chosen_only_if_the_others_are_notes():
    table = [["id", "message"], [1, "a"]]
    workbook(Notes=[["Read me"], ["first"]], May=[["Title"], [], *([None, *row] for row in table)])
    assert list(read(None, "t.xlsx")) == [{"id": 1, "message": "a"}]
    workbook(May=table, June=table[:1])
    with pytest.raises(UsageError, match="--sheet one of: 'May', 'June'"):
        read(None, "t.xlsx")
    assert len(read(None, "t.xlsx", sheet="june")) == 0


def test_a_formula_without_a_value_is_neither_empty_nor_zero():
    workbook(May=[["id", "twice"], [1, "=A2*2"]])
    with pytest.raises(UsageError, match="row 2: the formula in B2 has no value"):
        read(None, "t.xlsx")

    def with_values(*value):
        with xlsxwriter.Workbook("t.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_column("A1", ["n", 0])
            sheet.write_formula("A3", "=A2+2", None, *value)
        return [row["n"] for row in read(None, "t.xlsx")]

    assert with_values(2) == [0, 2]
    with pytest.raises(UsageError, match="row 3: the formula in A3 has no value"):
        with_values()


def test_a_csv_keeps_its_cells_and_gains_no_formula():
    table = read("id; Sum;note\n007;=1+1; 1.10 \n+44;;x\n".encode("utf-16"))
    out = written(table, "o.csv", {"note": "=2+2", "@n": -1e-7}, {"tags": ["é"], "on": DAY})
    assert out.read_bytes().decode().splitlines() == [
        "\ufeffid; Sum;note;output_note;'@n;tags;on;error;cost",
        "007;=1+1; 1.10 ;'=2+2;-1e-07;;;;0.0",
        '+44;;x;;;"[""é""]";2026-11-02;;0.0',
    ]


def test_json_lines_keep_their_spelling():
    table = read('{"n":1.10, "id":12345678901234567890123}\n{}\n{"text": "=1"}', "t.jsonl")
    lines = written(table, "o.jsonl", "a", "\ud83d", "c").read_text().splitlines()
    assert lines[0] == '{"n":1.10, "id":12345678901234567890123, "output": "a", "error": null, "cost": 0.0}'
    assert json.loads(lines[1]) == {"output": "\ud83d", "error": None, "cost": 0}
    lines = written(table, "o.csv", "a", "b", "c").read_text().splitlines()
    assert lines[1:] == ["1.10,12345678901234567890123,,a,,0.0", ",,,b,,0.0", ",,'=1,c,,0.0"]


def test_parquet_keeps_its_types_and_each_new_column_gets_one_that_holds_it():
    own = pa.table(
        {
            "id": pa.array([2**64 - 1, None, 3], pa.uint64()),
            "at": pa.array([1, 2, 3], pa.timestamp("ns", "UTC")),
            "price": [decimal.Decimal("1.10")] * 3,
            "who": [{"tags": ["a"]}] * 3,
        }
    )
    pq.write_table(own, "t.parquet")
    table = read(None, "t.parquet")
    first = {"n": 1, "big": 2**60, "mixed": True, "tags": [], "object": {}, "on": DAY}
    second = {"n": 0.5, "big": 0.5, "mixed": 2, "tags": [1], "object": {"a": 1}}
    out = pq.read_table(written(table, "o.parquet", first, second))
    assert out.select(own.column_names).equals(pq.read_table("t.parquet")[:2])
    assert out.select(list(first)).to_pydict() == {
        "n": [1.0, 0.5],
        "big": [str(2**60), "0.5"],
        "mixed": ["true", "2"],
        "tags": [[], [1]],
        "object": ["{}", '{"a": 1}'],
        "on": [DAY, None],
    }
    assert (
        written(table, "o.jsonl", None)
        .read_text()
        .startswith('{"id": 18446744073709551615, "at": "1970-01-01T00:00:00+00:00", "price": 1.10, ')
    )
    assert next(iter(read(None, written(table, "o.xlsx", None))))["id"] == "18446744073709551615"


def test_a_workbook_keeps_its_values_and_formats_and_gains_no_formula():
    book = workbook(May=[["id", "code", "on", "share"], ["007", 7, DAY, 0.25]])
    book["May"]["B2"].number_format, book["May"]["D2"].number_format = "000", "0.0%"
    book.save("t.xlsx")
    table = read(None, "t.xlsx")
    assert list(table) == [{"id": "007", "code": "007", "on": DAY, "share": 0.25}]
    output = {"sum": "=1+1", "raw": "\x1b[0m", "exact": 0.1 + 0.2, "long": 10**17 + 1}
    cells = openpyxl.load_workbook(written(table, "o.xlsx", output))["May"][2]
    assert [(cell.value, cell.number_format) for cell in cells[:4]] == [
        (cell.value, cell.number_format) for cell in openpyxl.load_workbook("t.xlsx")["May"][2]
    ]
    assert cells[4].data_type == "s"
    (row,) = read(None, "o.xlsx")
    assert {name: row[name] for name in output} == output | {"long": "100000000000000001"}
    assert pq.read_table(written(table, "o.parquet", None)).to_pylist()[0]["on"] == DAY


def test_text_that_a_workbook_would_cut_is_refused():
    table = read("text\nshort\n" + "a" * 40_000)
    with pytest.raises(UsageError, match="line 3: a workbook's cell holds only 32,767"):
        check_out(Path("o.xlsx"), table, 2)
    with pytest.raises(UsageError, match="a result has 40,000 characters"):
        written(table, "o.xlsx", "b" * 40_000)
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


def test_a_write_that_fails_leaves_the_old_file(monkeypatch):
    def fill_the_disk(path, results):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    table = read("id\n1\n")
    before = written(table, "o.csv", "a").read_text()
    monkeypatch.setattr(delimited, "write", fill_the_disk)
    with pytest.raises(UsageError, match="No space left"):
        written(table, "o.csv", "b")
    Path("t.csv").write_text("id\n0\n1\n")
    with pytest.raises(UsageError, match="has changed"):
        written(table, "o.csv", "b")
    assert (Path("o.csv").read_text(), len(list(Path().iterdir()))) == (before, 2)
