import datetime
import io
import zipfile

import docx
import openpyxl
import pptx
import pytest
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

import subflows
from subflows import LimitError, UsageError
from subflows.agents.attachments import office, parts
from subflows.cli import main as cli
from subflows.testing import FakeModel
from tests.agents.test_attachments import PNG, Viewer

pytestmark = pytest.mark.anyio

GIF = b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;"
PAGE = """<!DOCTYPE html><title>Menü</title><style>p {color: red}</style><script>track()</script>
<h1>Prices</h1><ul><li>tea &amp; cake<li><a href="https://example.com/">more</a></ul><img alt="a cup" src="data:,AAAA">
<table><tr><th>Kind<th>Size<th>Price<tr><td rowspan=2>tea<td>S|M<td>2<tr><td>L<td>3</table>"""


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def edited(content, name, change):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for part in old.namelist():
            new.writestr(part, change(old.read(part)) if part == name else old.read(part), zipfile.ZIP_DEFLATED)
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


async def read(given, **abilities):
    """The lines that the model gets, without notes at the end, and the cuts in the record."""

    async def main(ctx):
        (await ctx.agent("reader", "Read it.", attachments=given, allow_cuts=True)).unwrap()

    async with subflows.Session(model=(model := Viewer(**abilities))) as session:
        await session.run(main)
        cuts = session.workflows["workflow-1"].jobs["reader"].cuts
    lines = list(filter(None, model.requests[0].messages[0]["content"].split("\n")))
    return lines[1 : -3 - len(cuts)], [cut.partition(": ")[2] for cut in cuts]


async def test_a_word_document_reads_in_order_with_its_tables_and_margins():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_heading("Terms", 1)
    document.add_comment(document.add_paragraph("Pay in 30 days.").runs, "Too long?", initials="A")
    table = document.add_table(3, 2)
    for cell, text in zip(table._cells, ["Item", "Price", "tea", "2", "", "3"], strict=True):
        cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    document.add_picture(io.BytesIO(GIF))
    document.add_paragraph("Signed", "List Bullet")
    lines, cuts = await read(saved(document))
    assert lines[:2] == ["[Page header: Draft]", "# Terms"]
    assert lines[2].startswith("Pay in 30 days.")
    assert lines[3:7] == ["| Item | Price |", "| --- | --- |", "| tea | 2 |", "|  | 3 |"]
    assert lines[7:9] == ["[Picture: no description]", "- Signed"]
    assert "Too long?" in lines[-1]
    assert cuts == []


async def test_a_workbook_gives_each_sheet_with_values_as_they_are_meant():
    row = ["a, b", datetime.date(2026, 1, 2), 0.1 + 0.2, 0.075, 501, True, None, "=C3*2"]
    book = workbook(Sales=[["Title"], [], row], Old=[[None, 1]])
    book["Sales"]["D3"].number_format, book["Sales"]["E3"].number_format = "0%", "00000"
    book["Old"].sheet_state = "hidden"
    wrong_size = edited(saved(book), "xl/worksheets/sheet1.xml", lambda xml: xml.replace(b"A1:H3", b"A1:A1"))
    values = '"a, b",2026-01-02,0.3,7.5%,00501,TRUE,,=C3*2'
    assert await read(wrong_size) == (["[Sheet 'Sales']", "Title", values, "[Sheet 'Old', hidden]", ",1"], [])


async def test_a_long_sheet_is_cut_at_a_row_and_leaves_room_for_the_next(monkeypatch):
    monkeypatch.setattr("subflows.agents.attachments.package.MAX_SHEET_BYTES", 3000)
    lines, cuts = await read(saved(workbook(Long=[[n, "row"] for n in range(1000)], Short=[["total"]])))
    rows = lines[1:-2]
    assert 10 < len(rows) < 1000
    assert rows == [f"{n},row" for n in range(len(rows))]
    assert lines[-2:] == ["[Sheet 'Short']", "total"]
    assert cuts == [f"Sheet 'Long' is too large: all after row {len(rows)} is left out."]


async def test_slides_read_from_top_to_bottom_with_their_notes():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Plan"
    slide.shapes.add_picture(io.BytesIO(GIF), 0, 400)
    data = CategoryChartData()
    data.categories = ["Q1", "Q2"]
    data.add_series("Sales", [1, 2.5])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 300, 9, 9, data)
    table = slide.shapes.add_table(1, 2, 0, 200, 9, 9).table
    table.cell(0, 0).text, table.cell(0, 1).text = "who", "when"
    slide.shapes.add_group_shape().shapes.add_textbox(0, 100, 9, 9).text = "first"
    slide.notes_slide.notes_text_frame.text = "Speak slowly."
    deck.slides.add_slide(deck.slide_layouts[6]).element.set("show", "0")
    assert await read(saved(deck)) == (
        [
            "[Slide 1]", "# Plan", "first", "| who | when |", "[Chart: no title]", "|  | Q1 | Q2 |",
            "| Sales | 1 | 2.5 |", "[Picture: image.gif]", "[Notes]", "Speak slowly.", "[Slide 2, hidden]",
        ],
        [],
    )  # fmt: skip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_page_reads_as_markdown(tmp_path, encoding):
    (tmp_path / "MENU.HTM").write_text(PAGE, encoding, newline="\r\n")
    assert await read(tmp_path / "MENU.HTM") == (
        [
            "Menü", "# Prices", "- tea & cake", "- [more](https://example.com/)", "[Picture: a cup]",
            "| Kind | Size | Price |", "| --- | --- | --- |", r"| tea | S\|M | 2 |", "|  | L | 3 |",
        ],
        [],
    )  # fmt: skip


async def test_a_page_that_is_too_deep_or_too_long_keeps_its_text_and_says_so(monkeypatch):
    lines, (cut,) = await read(b"<html>" + b"<div>" * 5000 + b"deep" + b"</div>" * 5000 + b"after")
    assert lines == ["deep", "after"]
    assert "too intricate" in cut
    monkeypatch.setattr("subflows.agents.attachments.markup.MAX_TAGS", 3)
    assert await read(b"<html><p>1<p>2<p>3") == (["1", "2"], ["All after the first 3 tags is left out."])


async def test_a_page_goes_as_source_under_another_name_or_without_the_extra(tmp_path, monkeypatch):
    (tmp_path / "page.txt").write_text(PAGE, "utf-8")
    assert "<script>" in (await read(tmp_path / "page.txt"))[0][0]
    monkeypatch.setattr(parts, "find_spec", lambda name: None)
    assert "<script>" in (await read(PAGE.encode()))[0][0]


async def test_a_page_keeps_the_reference_that_stored_fingerprints_hold():
    async def main(ctx):
        return ctx.agent("reader", "Read it.", attachments=PAGE.encode())._job.assignment.attachments

    (reference,) = await subflows.run(main, model=FakeModel())
    assert reference.keys() == {"name", "media_type", "size", "sha256"}
    assert reference["media_type"] == "text/plain"


async def test_a_bomb_or_a_missing_extra_raises_at_the_call(monkeypatch):
    empty = saved(docx.Document())
    for filling, excess in [(b" " * 33 * 2**20, "32 MB of XML"), (b"<p/>" * 1_000_000, "1,000,000 XML elements")]:
        with pytest.raises(LimitError, match=excess):
            await read(edited(empty, "word/document.xml", lambda xml, filling=filling: xml + filling))
    monkeypatch.setattr(office, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install .\.\[documents\]"):
        await read(empty)


async def test_what_a_model_could_not_be_shown_is_in_the_record():
    damaged = edited(saved(docx.Document()), "word/document.xml", lambda xml: xml[:-20])
    _, cuts = await read([PNG, damaged, b"whole", b"Q" * 50_000], context_tokens=1000)
    starts = ["This is an image", "This file can't be read", "It is too long"]
    assert [cut[: len(start)] for cut, start in zip(cuts, starts, strict=True)] == starts


def test_a_cut_is_one_event_and_stays_with_the_stored_result(tmp_path, capsys):
    async def main(ctx):
        await ctx.agent("reader", "Read it.", int, attachments=ctx.artifact("scan", PNG), allow_cuts=True)

    store, events, replies = str(tmp_path / "runs.db"), [], iter(["not a number", "1"])
    options = {"model": Viewer(lambda request: next(replies)), "store": store, "on_event": events.append}
    subflows.run_sync(main, **options)
    subflows.run_sync(main, reuse="workflow-1", **options)
    note = "This is an image, which this model can't see."
    cuts = [(event.path, event.data) for event in events if event.type == "attachment.cut"]
    assert cuts == [("reader", {"name": "scan", "note": note})]
    for arguments in (["workflow-1"], ["workflow-2", "reader"], ["workflow-2", "--json"]):
        assert cli(["show", *arguments, "--store", store]) == 0
        assert f"scan: {note}" in capsys.readouterr().out
