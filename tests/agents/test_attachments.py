import base64
import io
import os
import sqlite3

import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

import subflows
from subflows import LimitError, UsageError
from subflows.agents.attachments import attachments
from subflows.agents.attachments import parts as attachment_parts
from subflows.agents.attachments import pdf as attachment_pdf
from subflows.models.protocol import ModelInfo
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


class Viewer(FakeModel):
    def __init__(self, reply=None, **abilities):
        super().__init__(reply)
        self.abilities = ModelInfo(**abilities)

    async def info(self, resources):
        return self.abilities


def pdf(*pages, password=None):
    def entries(**given):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in given.items()})

    writer = pypdf.PdfWriter()
    font = entries(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, stream = writer.add_blank_page(200, 200), DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf ({text}) Tj ET".encode())
        page.replace_contents(stream)
        page.update(entries(Resources=entries(Font=entries(F1=font))))
    if password:
        writer.encrypt(password, algorithm="RC4-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


async def sent(given, allow_cuts=False, encoding=None, **abilities):
    async def main(ctx):
        (await ctx.agent("reader", "Read it.", attachments=given, allow_cuts=allow_cuts)).unwrap()

    async with subflows.Session(model := Viewer(**abilities), encoding=encoding) as session:
        await session.run(main)
    (message,) = model.requests[0].messages
    assert message.keys() == {"role", "content"}
    return message["content"]


async def test_text_reads_the_same_however_it_was_saved(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "menu.PDF").write_bytes("café\r\nthé\r\n".encode(encoding))
        opening, *rest = (await sent(tmp_path / "menu.PDF", encoding="cp1252", images=True, pdfs=True)).split("\n")
        assert opening.endswith(' name="menu.PDF">')
        assert rest == ["café", "thé", f"</{opening[1:20]}>", "", "Read it."]


async def test_ambiguous_text_raises_at_the_call_and_names_the_option():
    with pytest.raises(UsageError, match="--encoding cp1252"):
        await sent("Total: £12.50".encode("cp1252"))


async def test_images_and_pdfs_go_natively_or_as_text_with_a_note():
    report = pdf("Sales rose.", "")
    parts = await sent([PNG, report, b"notes"], images=True, pdfs=True)
    assert [part["type"] for part in parts] == ["text", "image_url", "text", "file", "text", "text"]
    assert parts[1]["image_url"] == {"url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"}
    assert base64.b64decode(parts[3]["file"]["file_data"].removeprefix("data:application/pdf;base64,")) == report
    assert await attachment_parts.tokens([{"content": parts}, {"content": None}], None, None) >= 3 * 6000

    text = await sent([PNG, report], allow_cuts=True)
    assert "this model can't see" in text
    assert "[Page 1]\nSales rose.\n\n[Page 2]\n" in text


async def test_a_pdf_that_a_provider_would_refuse_is_read_here_or_explained(monkeypatch, capfd):
    assert "[Page 101]\nlast" in await sent(pdf(*[""] * 100, "last"), pdfs=True)
    assert "needs a password" in await sent(pdf("secret", password="x"), allow_cuts=True, pdfs=True)
    assert "it is damaged" in await sent(pdf("half")[:200], allow_cuts=True, pdfs=True)
    monkeypatch.setattr("subflows.agents.attachments.text.MAX_UNPACKED", 20)
    assert "stopped at page 2 of 3" in await sent(pdf("one", "two", "three"), allow_cuts=True)
    monkeypatch.setattr("subflows.agents.attachments.text.READING_SECONDS", 0)
    assert "too long, so it stopped at page 1 of 1" in await sent(pdf("slow"), allow_cuts=True)
    assert capfd.readouterr() == ("", "")


async def test_long_texts_share_the_context_and_say_where_they_were_cut():
    text = await sent([b"short", b"Q" * 50_000, "Ж".encode() * 5000], allow_cuts=True, context_tokens=1000)
    assert "\nshort\n" in text
    assert 300 < text.count("Q") <= 747
    assert text.count("Ж") == text.count("Q") // 2
    assert text.count("too long for this model's context") == 2


@pytest.mark.parametrize("context", [None, 200_000])
async def test_text_is_whole_as_long_as_the_context_holds_it(context):
    log = "all is well\n" * 40_000 + "FATAL"  # 160,000 tokens
    assert log in await sent(log.encode(), context_tokens=context)


async def test_a_refused_attachment_raises_at_the_call_and_uses_no_name(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge.txt", "wb") as file:  # noqa: ASYNC230
        file.truncate(2**32)
    mistakes = [
        (tmp_path / "absent.txt", UsageError, "No such file"),
        ("some text\0" * 500, UsageError, "for text, attach ctx.artifact"),
        (tmp_path, UsageError, "is a folder"),
        (tmp_path / "pipe", UsageError, "a pipe"),
        (b"\x7fELF\0\0", UsageError, "not text, a PDF"),
        (b"PK\x03\x04\0\0", UsageError, "a damaged Office file"),
        (b"\xd0\xcf\x11\xe0\0\0", UsageError, "old format, or has a password"),
        (io.BytesIO(b"a\nb"), UsageError, "got BytesIO"),
        ({b"a", b"b"}, UsageError, "sorted"),
        ({"path": "x"}, UsageError, "what ctx.artifact returned"),
        ({"artifact": "x", "sha256": "0" * 64}, UsageError, "unknown artifact"),
        (tmp_path / "huge.txt", LimitError, "over 20 MB"),
        ([b"a" * 11 * 2**20] * 2, LimitError, "over 20 MB"),
        (iter(lambda: b"a", None), LimitError, r"max 20\)"),
    ]

    async def main(ctx):
        for given, error, message in mistakes:
            with pytest.raises(error, match=message):
                ctx.agent("reader", "Read it.", attachments=given)
        return await ctx.agent("reader", "Read it.", attachments=[])

    assert (await subflows.run(main, model=FakeModel())).ok


async def test_a_fan_out_reads_and_stores_its_file_once(tmp_path, monkeypatch):
    calls = []
    for module, name in ((attachments, "_read"), (attachment_pdf, "from_pdf")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: calls.append(real) or real(*args))
    monkeypatch.setattr(attachments, "_SETTLED_SECONDS", -1)
    (tmp_path / "report.pdf").write_bytes(pdf("Unmistakable"))

    async def main(ctx):
        await ctx.wait([ctx.agent(f"read-{i}", "Read it.", attachments=tmp_path / "report.pdf") for i in range(20)])

    await subflows.run(main, model=(model := FakeModel()), store=tmp_path / "runs.db")
    assert sum("Unmistakable" in request.messages[0]["content"] for request in model.requests) == 20
    assert len(calls) == 2
    database = sqlite3.connect(tmp_path / "runs.db")
    dump = "".join(database.iterdump())
    database.close()
    assert dump.count("Unmistakable") + dump.count(b"Unmistakable".hex().upper()) == 1


async def test_a_changed_file_runs_its_job_again_and_a_conversation_keeps_the_old_one(tmp_path):
    async def read(ctx):
        return (await ctx.agent("reader", "Read it.", attachments=tmp_path / "a.txt")).id

    async def go_on(ctx, id):
        (await ctx.agent("more", "And?", resume=id)).unwrap()

    options = {"model": (model := FakeModel()), "store": tmp_path / "runs.db"}
    (tmp_path / "a.txt").write_text("first")
    id = await subflows.run(read, **options)
    await subflows.run(read, reuse="workflow-1", **options)
    (tmp_path / "a.txt").write_text("other")
    await subflows.run(read, reuse="workflow-1", **options)
    await subflows.run(go_on, id, **options)
    assert [request.messages[0]["content"].split("\n")[1] for request in model.requests] == ["first", "other", "first"]


async def test_a_script_attaches_only_its_own_runs_artifacts(tmp_path):
    source = """
async def inner(ctx):
    return await ctx.agent("reader", "Read it.", attachments=input["path"])

refused = [not (await ctx.workflow("inner", inner)).ok]
for given in (input["path"], [input["path"]], input["foreign"]):
    try:
        ctx.agent("reader", "Read it.", attachments=given)
    except Exception as error:
        refused.append("its own run's artifacts" in str(error))
(await ctx.agent("reader", "Read it.", attachments=[ctx.artifact("own.txt", "mine")])).unwrap()
return refused
"""

    async def keep(ctx):
        return ctx.artifact("earlier.txt", "from another run")

    async def attach(ctx, reference):
        (await ctx.agent("reader", "Read it.", attachments=reference)).unwrap()

    (tmp_path / "a.txt").write_text("private")
    async with subflows.Session(model := FakeModel()) as session:
        given = {"path": str(tmp_path / "a.txt"), "foreign": await session.run(keep)}
        assert await session.run(subflows.Script(source), given) == [True] * 4
        await session.run(attach, given["foreign"])
        with pytest.raises(UsageError, match="unknown artifact"):
            await session.child("another owner").run(attach, given["foreign"])
    assert [request.messages[0]["content"].split("\n")[1] for request in model.requests] == ["mine", "from another run"]
