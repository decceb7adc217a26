"""What ordinary documents hold reaches the model, and anything else in them is a cut."""

import datetime
import io
import zipfile

import docx
import pptx
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from pptx.chart.data import XyChartData
from pptx.enum.chart import XL_CHART_TYPE

from subflows.agents.attachments import shapes
from subflows.agents.attachments.check import checked, mark
from tests.agents.test_attachments import sent
from tests.agents.test_documents import GIF, edited, read, saved, workbook

pytestmark = pytest.mark.anyio

OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"
SHEET = "xl/worksheets/sheet1.xml"
SPACES = (
    'xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:x="urn:example" '
    f'xmlns:r="{OFFICE}/relationships" xmlns:m="{OFFICE}/math"'
)


def word(body, **parts):
    """A part's keyword is the kind of its link and the link's id. Its value is its name and its content."""
    links = "".join(
        f'<Relationship Id="{kind}" Type="{OFFICE}/relationships/{kind}" Target="{name}"/>'
        for kind, (name, _) in parts.items()
    )
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", f"<document {SPACES}><body>{body}</body></document>")
        archive.writestr("word/_rels/document.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, content in parts.values():
            archive.writestr(f"word/{name}", content)
    return file.getvalue()


def run(text, looks=""):
    return f"<r><rPr>{looks}</rPr><t>{text}</t></r>"


def field(instruction, result="", form=""):
    return (
        f'<r><fldChar fldCharType="begin"><ffData>{form}</ffData></fldChar></r><r><instrText>{instruction}</instrText>'
        f'</r><r><fldChar fldCharType="separate"/></r>{run(result)}<r><fldChar fldCharType="end"/></r>'
    )


def box(state):
    return f'<sdt><sdtPr><checkbox><checked val="{state}"/></checkbox></sdtPr><sdtContent/></sdt>'


def row(*cells, looks=""):
    return f"<tr><trPr>{looks}</trPr>{''.join(f'<tc><p>{run(cell)}</p></tc>' for cell in cells)}</tr>"


HALF = "<m:oMath><m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f></m:oMath>"
TEXT_BOX = f"<txbxContent><p>{run('Aside')}</p></txbxContent>"
CITIES = '<ddList><result val="1"/><listEntry val="Oslo"/><listEntry val="Rome"/></ddList>'
STRUCK, RAISED = "<strike/>", '<vertAlign val="superscript"/>'
TWICE = f"<AlternateContent><Choice>{TEXT_BOX}</Choice><Fallback>{TEXT_BOX}</Fallback></AlternateContent>"
PARAGRAPHS = {
    "Acme pays 4,870": f'<fldSimple instr="A">{run("Acme")}</fldSimple>{run(" pays ")}{field("B", "4,870")}',
    "☒ Yes ☐ No": box(1) + run(" Yes ") + box(0) + run(" No"),
    "☒☐": field("FORMCHECKBOX", form="<checkBox><checked/></checkBox>") + field("FORMCHECKBOX", form="<checkBox/>"),
    "Rome": field("FORMDROPDOWN", form=CITIES),
    "☑≤": '<r><sym font="Wingdings" char="F0FE"/><sym font="Symbol" char="F0A3"/></r>',
    "in 60 days": f"{run('in ')}<del><r><delText>30</delText></r></del><ins>{run('60')}</ins>{run(' days')}",
    "~~void~~ 10^6^": run("vo", STRUCK) + run("id ", STRUCK) + run("10") + run("6", RAISED),
    "at (1)/(2)": run("at ") + HALF,
    "[Text box: Aside]": f"<r>{TWICE}</r>",
    "[DRAFT]": '<r><pict><shape><textpath string="DRAFT"/></shape></pict></r>',
    "new": f"<x:wrapper>{run('new')}</x:wrapper>",
}


async def test_a_word_paragraph_reads_as_word_shows_it():
    assert await read(word("".join(f"<p>{each}</p>" for each in PARAGRAPHS.values()))) == (list(PARAGRAPHS), [])


async def test_a_word_row_keeps_its_columns():
    rows = row("Item", "Debit", "Credit") + row("950", "120", looks='<gridBefore val="1"/>') + row("x", looks="<del/>")
    lines, cuts = await read(word(f"<tbl>{rows}<sdt><sdtContent>{row('Rent')}</sdtContent></sdt></tbl>"))
    assert (lines[2:], cuts) == (["|  | 950 | 120 |", "| Rent |  |  |"], [])


async def test_word_lists_have_their_numbers():
    levels = [("decimal", "%1.", 4), ("decimal", "%1.%2", 1), ("lowerRoman", "(%3)", 1)]
    rules = "".join(
        f'<lvl ilvl="{level}"><start val="{start}"/><numFmt val="{style}"/><lvlText val="{text}"/></lvl>'
        for level, (style, text, start) in enumerate(levels)
    )
    numbering = (
        f'<numbering><abstractNum abstractNumId="0">{rules}</abstractNum><num numId="1"><abstractNumId val="0"/></num>'
        '<num numId="2"><abstractNumId val="0"/><lvlOverride ilvl="0"><startOverride val="1"/></lvlOverride></num>'
        "</numbering>"
    )
    items = [(1, 0), (1, 1), (1, 1), (1, 2), (1, 2), (1, 0), (1, 1), (2, 0), (2, 0)]
    body = "".join(
        f'<p><pPr><numPr><numId val="{id}"/><ilvl val="{level}"/></numPr></pPr>{run("x")}</p>' for id, level in items
    )
    lines, _ = await read(word(body, numbering=("numbering.xml", numbering)))
    assert [line.split()[0] for line in lines] == ["4.", "4.1", "4.2", "(i)", "(ii)", "5.", "5.1", "1.", "2."]


async def test_word_gives_what_other_parts_hold():
    points = "".join(f'<pt modelId="{name}"><t><p>{run(name)}</p></t></pt>' for name in ("Clerk", "Chief"))
    document = word(
        f'<p>{run("Fee")}<r><footnoteReference id="7"/></r></p><altChunk r:id="aFChunk"/>'
        '<p><r><drawing><relIds r:dm="diagramData"/></drawing><object><OLEObject r:id="package"/></object></r></p>',
        footnotes=("footnotes.xml", f'<footnotes><footnote id="7"><p>{run("Net.")}</p></footnote></footnotes>'),
        aFChunk=("chunk.html", "<p>The deposit is <b>900</b> euros."),
        diagramData=("data.xml", f'<m><ptLst>{points}</ptLst><cxnLst><cxn srcId="Chief" destId="Clerk"/></cxnLst></m>'),
        package=("sheet.xlsx", saved(workbook(Rates=[["tea", 2]]))),
    )
    assert await read(document) == (
        [
            "Fee[^1]", "The deposit is **900** euros.", "[Diagram]", "- Chief", "  - Clerk", "[Embedded file]",
            "[Sheet 'Rates']", "tea,2", "[End of the embedded file]", "[^1]: Net.",
        ],
        [],
    )  # fmt: skip


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (word(f"<p>{run('12')}<x:amount>12</x:amount></p>"), "such as '12'"),
        (word('<p><r><x:rating stars="4"/></r></p>'), "'rating'"),
        (word('<p><graphicData uri="urn:gauge"><x:gauge at="4"/></graphicData></p>'), "gauge"),
        (word("<p/>", ledger=("ledger.xml", "<ledger>Owed: 700</ledger>")), "Owed: 700"),
        (word('<altChunk r:id="aFChunk"/>', aFChunk=("letter.rtf", r"{\rtf1 Dear}")), "letter.rtf"),
        (word('<p><OLEObject r:id="oleObject"/></p>', oleObject=("old.bin", b"\xd0\xcf\x11\xe0")), "old.bin"),
        (word('<p><chart r:id="absent"/></p>'), "not in the file"),
        (edited(saved(workbook(A=[[1]])), SHEET, lambda xml: xml.replace(b"<v>", b"<w>9</w><v>")), "'9'"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)  # fmt: skip
async def test_what_is_not_known_is_a_cut(document, cause):
    _, (cut,) = await read(document)
    assert cause in cut


async def test_a_fault_in_a_converter_is_a_cut(monkeypatch):
    document = docx.Document()
    document.add_paragraph("Pay 4,870 euros.")
    monkeypatch.setattr(shapes.Converter, "piece", lambda self, element: "")
    assert await read(saved(document)) == (
        [],
        ["Text that could not be converted is left out, such as 'Pay 4,870 euros.'."],
    )


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.text("12a,", min_size=1, max_size=2), st.booleans())))
def test_the_check_misses_no_lost_piece_however_common_its_text(pieces):
    kept, cuts = [piece for piece, is_kept in pieces if is_kept], []
    assert checked("1".join(map(mark, kept)), [piece for piece, _ in pieces], cuts) == "1".join(kept)
    assert bool(cuts) == (len(kept) < len(pieces))


async def test_a_workbook_gives_durations_units_comments_and_charts():
    book = workbook(Hours=[[datetime.timedelta(hours=37, minutes=30), 1.5, 1234.5, 2, 1500]])
    sheet = book["Hours"]
    for cell, format in zip(sheet[1][1:], ["h:mm", "#,##0.00\\ [$€-407]", '0" kg"', '0,"k"'], strict=True):
        cell.number_format = format
    sheet["D1"].comment, sheet["D1"].hyperlink = Comment("Net or gross?", "A"), "https://example.com/"
    sheet.oddFooter.center.text = "R&&D"
    sheet.merge_cells("E1:F1")
    (chart := BarChart()).add_data(Reference(sheet, 3, 1))
    chart.title = "Costs"
    sheet.add_chart(chart)
    assert await read(saved(book)) == (
        [
            "[Sheet 'Hours']", "37:30:00,36:00:00,1234.5 €,2 kg,1500", "[Page footer: R&D]",
            "[Link at D1 (2 kg): https://example.com/]", "[Comment on D1 (2 kg): Net or gross?]", "[Chart: Costs]",
            "|  | the cells 'Hours'!$C$1 |",
        ],
        [],
    )  # fmt: skip


async def test_a_formula_that_was_never_calculated_is_not_zero():
    book = saved(workbook(Sums=[[2, "=A1*2"]]))
    with_zero = edited(book, SHEET, lambda xml: xml.replace(b"</f><v></v>", b"</f><v>0</v>"))
    assert with_zero != edited(book, "", None)
    assert (await read(with_zero))[0][1] == "2,=A1*2"
    calculated = edited(with_zero, "xl/workbook.xml", lambda xml: xml.replace(b'fullCalcOnLoad="1"', b""))
    assert (await read(calculated))[0][1] == "2,0"


async def test_a_workbook_gives_what_lies_over_its_cells():
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet("Form")
        sheet.embed_image("A1", "logo.gif", {"image_data": io.BytesIO(GIF + bytes(50))})
        sheet.insert_checkbox("B1", True)
        sheet.write_array_formula("C1:D1", "{=A2:B2}")
        sheet.insert_button("A3", {"caption": "Insured"})
        sheet.insert_textbox("A9", "Sign here")
        sheet.data_validation("A5", {"validate": "list", "source": ["yes", "no"]})

    def tick(vml):
        return vml.replace(b'ObjectType="Button">', b'ObjectType="Checkbox"><x:Checked>1</x:Checked>')

    assert await read(edited(file.getvalue(), "xl/drawings/vmlDrawing1.vml", tick)) == (
        ["[Sheet 'Form']", "[Picture: no description],TRUE,=A2:B2,", "[Control at A3: ☒ Insured]", "Sign here"],
        [],
    )


async def test_a_slide_gives_numbers_equations_and_points():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    body = slide.placeholders[1]
    body.text = "It is free.\nThe rate is "
    for paragraph in body.text_frame.paragraphs:
        etree.SubElement(paragraph._p.get_or_add_pPr(), "buAutoNum", type="alphaLcParenR")
    paragraph._p.append(etree.fromstring(f"<x:m {SPACES}>{HALF}</x:m>"))
    body.element.addprevious(wrapper := etree.Element("AlternateContent"))
    etree.SubElement(wrapper, "Choice").append(body.element)
    series = (data := XyChartData()).add_series("Load")
    series.add_data_point(1, 2.5)
    slide.shapes.add_chart(XL_CHART_TYPE.XY_SCATTER, 0, 9_000_000, 9, 9, data)
    lines = ["[Slide 1]", "a) It is free.", "b) The rate is (1)/(2)", "[Chart: no title]", "|  | 1 |", "| Load | 2.5 |"]
    assert await read(saved(deck)) == (lines, [])


async def test_a_page_gives_its_forms_numbers_and_formulas():
    page = """<html><p><input type=radio checked>Yes<input type=radio>No<input value=4870><input type=hidden value=x>
    <p><select><option>Oslo<option selected>Rome</select><ol type=a start=2><li>b<li value=5>e</ol>
    <p><math><mfrac><mn>1</mn><mn>2</mn></mfrac></math></p><iframe srcdoc="<p>inner"></iframe></html>after"""
    lines, cuts = await read(page.encode())
    assert [" ".join(line.split()) for line in lines] == [
        "☒ Yes ☐ No [4870]", "☐ Oslo ☒ Rome", "b. b", "e. e", "(1)/(2)", "inner", "after",
    ]  # fmt: skip
    assert cuts == []


def stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


HELVETICA = "/Subtype /Type1 /BaseFont /Helvetica"
GLYPHS = "/Subtype /Type0 /BaseFont /Body /Encoding /Identity-H /DescendantFonts [<< /Subtype /CIDFontType2 >>]"
LABEL = "BT /F 12 Tf 20 100 Td (Amount:) Tj ET"
SCAN = "q 200 0 0 200 0 0 cm /I Do Q"


def one_page(content, font=HELVETICA, notes="", form="", entries=""):
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R /AcroForm << {form} >> >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 200 200] /Contents 4 0 R /Annots [{notes}] "
        f"/Resources << /Font << /F << /Type /Font {font} >> >> /XObject << /I 5 0 R >> >> >>",
        stream(content, entries),
        stream("x", "/Subtype /Image /Width 1 /Height 1 /BitsPerComponent 8 /ColorSpace /DeviceGray"),
        stream("1 beginbfchar\n<0037> <0054>\nendbfchar"),
    ]
    text, table = "%PDF-1.7\n", "xref\n0 7\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{each}\nendobj\n"
    return f"{text}{table}trailer\n<< /Size 7 /Root 1 0 R >>\nstartxref\n{len(text)}\n%%EOF\n".encode()


async def test_a_pdf_gives_its_form_and_comments_also_beside_the_file():
    notes = (
        "<< /Subtype /Widget /Parent << /FT /Tx /T (amount) /V (4870.25) >> >>"
        "<< /Subtype /Widget /FT /Btn /T (insured) /V /Yes >> << /Subtype /Widget /FT /Btn /T (late) /V /Off >>"
        "<< /Subtype /Widget /FT /Ch /T (city) /V (2) /Opt [[(1) (Oslo)] [(2) (Rome)]] >>"
        "<< /Subtype /Text /Contents (Too high.) >>"
    )
    filled = one_page(LABEL, notes=notes, form="/Fields [<< /FT /Tx /T (case) /V (A7) >>]")
    values = [
        "[Field amount: 4870.25]", "[Field insured: ☒ Yes]", "[Field late: ☐]", "[Field city: Rome]",
        "[Comment: Too high.]", "[Field case: A7]",
    ]  # fmt: skip
    assert await read(filled) == (["[Page 1]", "Amount:", *values], [])
    _, file, beside, _ = await sent(filled, pdfs=True)
    assert file["type"] == "file"
    assert all(value in beside["text"] for value in values)


PAGES = {
    "blank": (one_page("0 0 200 200 re f"), None),
    "a picture beside text": (one_page(f"{SCAN} {LABEL}"), None),
    "mapped glyphs": (one_page("BT /F 9 Tf <0037> Tj ET", f"{GLYPHS} /ToUnicode 6 0 R"), None),
    "glyph numbers": (one_page("BT /F 9 Tf <0037004b0048> Tj ET", GLYPHS), "no map"),
    "half a map": (one_page("BT /F 9 Tf <0037004b> Tj ET", f"{GLYPHS} /ToUnicode 6 0 R"), "no map"),
    "glyph names": (one_page(LABEL, f"{HELVETICA} /Encoding << /Differences [65 /g17] >>"), "no map"),
    "a slash": (one_page("BT /F 9 Tf (and/or) Tj ET", f"{HELVETICA} /Encoding << /Differences [111 /o] >>"), None),
    "glyphs in order": (one_page('BT /F 9 Tf (!"#$#%) Tj ET', "/Subtype /TrueType /BaseFont /Body"), "no map"),
    "a scan": (one_page(SCAN), "scanned"),
    "a stamped scan": (one_page(f"{SCAN} BT /F 6 Tf 5 5 Td (Page 1) Tj ET"), "scanned"),
    "outlines": (one_page("0 0 m " + "1 2 3 4 5 6 c " * 50 + "f"), "drawn"),
    "a broken stream": (one_page("not compressed at all, and long", entries="/Filter /FlateDecode"), "damaged"),
    "a scripted form": (one_page(LABEL, form="/XFA 6 0 R"), "XFA"),
}


@pytest.mark.parametrize(("page", "cause"), PAGES.values(), ids=PAGES)
async def test_a_pdf_page_is_a_cut_if_its_text_is_missing_or_noise(page, cause):
    _, cuts = await read(page)
    assert [cause in cut for cut in cuts] == ([True] if cause else [])
