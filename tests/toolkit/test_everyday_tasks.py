"""Scripts as a model would write them, through the toolkit, and what they cost."""

import json
import sys

import pytest

import subflows
from subflows import Limits, Session, Toolkit
from subflows.testing import FakeModel, call
from tests.tools.checkouts import write

pytestmark = pytest.mark.anyio

REVIEW = """
paths = (await ctx.tool("list", "list_files", {"glob": "*.py"})).unwrap()
results = await ctx.wait([ctx.agent(path, f"Review {path}", tools=["read_file"]) for path in paths])
return [r.unwrap() for r in results]
"""


def reply(request):
    if not request.tools:
        return {"labels": ["bug" if "crash" in row else "idea" for row in json.loads(request.prompt)]}
    last = request.messages[-1]
    return last["content"] if last["role"] == "tool" else call("read_file", path=request.name)


@pytest.fixture
def model():
    return FakeModel(reply)


@pytest.fixture
async def toolkit(tmp_path, model):
    tools = [*subflows.file_tools(tmp_path, writable=True), subflows.command("tests", [sys.executable, "test.py"])]
    limits = Limits(max_script_jobs=100, cost_budget=5)
    async with Session(model, tools=tools, workspace=tmp_path, limits=limits) as session:
        yield Toolkit(session)


async def report_of(toolkit, script, **arguments):
    started = json.loads(await toolkit.call("start_workflow", {"script": script, **arguments}))
    assert "id" in started, started
    report = json.loads(await toolkit.call("get_workflow", {"id": started["id"], "wait": 100}))
    assert report["status"] == "completed", report
    return report


async def test_sixty_files_are_reviewed_with_no_paid_listing_and_then_only_the_one_that_changed(toolkit, tmp_path):
    write(tmp_path, {f"m{i:02}.py": f"x = {i}" for i in range(60)})
    first = await report_of(toolkit, REVIEW)
    assert (first["counts"], first["result"][7]) == ({"completed": 60}, "x = 7")
    write(tmp_path, {"m07.py": "fixed"})
    again = await report_of(toolkit, REVIEW, reuse=first["id"])
    assert (again["reused"], again["result"][7]) == (59, "fixed")


async def test_a_review_with_the_text_in_its_prompt_costs_one_call_again(toolkit, tmp_path, model):
    script = """
    import json
    paths = (await ctx.tool("list", "list_files")).unwrap()
    texts = await ctx.wait([ctx.tool(f"read/{path}", "read_file", {"path": path}) for path in paths])
    return len(await ctx.wait([ctx.agent(path, json.dumps([text.unwrap()])) for path, text in zip(paths, texts)]))
    """
    write(tmp_path, dict.fromkeys("abc", "text"))
    first = await report_of(toolkit, script)
    write(tmp_path, {"b": "crash"})
    await report_of(toolkit, script, reuse=first["id"])
    assert [request.name for request in model.requests[3:]] == ["b"]


async def test_a_pattern_is_counted_in_a_large_log(toolkit, tmp_path, model):
    write(tmp_path, {"app.log": ("INFO all is well with this request\n" * 9 + "ERROR 503 upstream\n") * 6300})
    script = """
    import re
    return len(re.findall(r"ERROR 5\\d\\d", (await ctx.tool("log", "read_file", {"path": "app.log"})).unwrap()))
    """
    assert (tmp_path / "app.log").stat().st_size > 2_000_000
    assert ((await report_of(toolkit, script))["result"], model.requests) == (6300, [])


async def test_rows_are_classified_and_the_counts_written_with_no_paid_writer(toolkit, tmp_path, model):
    write(
        tmp_path,
        {"in.csv": "\ufeffid,text\r\n" + "".join(f'{i},"a, {"crash" * (i % 3 == 0)}"\r\n' for i in range(300))},
    )
    script = """
    import collections, csv, io, json
    text = (await ctx.tool("in", "read_file", {"path": "in.csv"})).unwrap()
    rows = [row["text"] for row in csv.DictReader(io.StringIO(text))]
    schema = {"type": "object", "properties": {"labels": {"type": "array"}}, "required": ["labels"]}
    jobs = [ctx.agent(f"from-{at}", json.dumps(rows[at : at + 30]), schema) for at in range(0, len(rows), 30)]
    counts = collections.Counter(label for r in await ctx.wait(jobs) for label in r.unwrap()["labels"])
    out = io.StringIO()
    csv.writer(out, lineterminator="\\n").writerows(sorted(counts.items()))
    return (await ctx.tool("out", "write_file", {"path": "out.csv", "content": out.getvalue()})).unwrap()
    """
    await report_of(toolkit, script)
    assert ((tmp_path / "out.csv").read_text(), len(model.requests)) == ("bug,100\nidea,200\n", 10)


async def test_a_function_is_renamed_and_the_tests_are_run(toolkit, tmp_path, model):
    write(tmp_path, {"lib.py": "def old():\r\n    pass\r\n" + "old()\r\n" * 14, "test.py": "import lib\nlib.new()\n"})
    script = """
    import re
    before = (await ctx.tool("before", "tests")).unwrap()["exit_code"]
    hits = (await ctx.tool("find", "search_files", {"pattern": r"\\bold\\("})).unwrap()
    for path in {hit.split(":")[0] for hit in hits}:
        text = (await ctx.tool(f"read/{path}", "read_file", {"path": path})).unwrap()
        await ctx.tool(f"write/{path}", "write_file", {"path": path, "content": re.sub(r"\\bold\\(", "new(", text)})
    return [before, len(hits), (await ctx.tool("after", "tests")).unwrap()["exit_code"]]
    """
    assert ((await report_of(toolkit, script))["result"], model.requests) == ([1, 15, 0], [])
    assert (tmp_path / "lib.py").read_bytes().count(b"new()\r\n") == 14


async def test_failed_jobs_of_every_kind_come_before_the_result(tmp_path):
    script = """
    async def part(ctx):
        raise KeyError("lost")
    ctx.artifact("notes.txt", "kept")
    await ctx.wait([ctx.workflow("part", part), ctx.tool("read", "read_file", {"path": "none"})])
    return "all is well"
    """
    told = []
    async with Session(FakeModel(), tools=subflows.file_tools(tmp_path), notify=told.append) as session:
        toolkit = Toolkit(session)
        id = json.loads(await toolkit.call("start_workflow", {"script": script}))["id"]
        await session.wait(id)
        report = await toolkit.call("get_workflow", {"id": id})
        assert json.loads(await toolkit.call("get_workflow", {"id": id, "artifact": "notes.txt"}))["text"] == "kept"
    for text in (report, told[0].text):
        assert text.index("lost") < text.index("there is no") < text.index("all is well")


async def test_the_description_gives_the_budget_and_what_is_free(toolkit):
    description = toolkit.anthropic_definitions[0]["description"]
    for words in ("5 dollars", "ctx.usage", "ctx.tool(", " key", "ctx.apply(", "read_file (path, line, offset"):
        assert words in description


async def test_the_pure_modules_work_behind_the_walls_in_the_hosts_time_zone(monkeypatch):
    script = """
    import ast, base64, datetime, decimal, fnmatch, fractions, hashlib, html, os, unicodedata
    from urllib.parse import urlparse, quote
    return [
        ast.literal_eval("{'a': [1]}"), base64.b64encode(b"a").decode(), str(decimal.Decimal("0.1") * 3),
        fnmatch.fnmatch("a.py", "*.py"), str(fractions.Fraction(2, 4)), hashlib.sha256(b"").hexdigest()[:4],
        hashlib.new("md5").hexdigest()[:4], html.unescape("&eacute;"), unicodedata.name("a"), quote("é"),
        urlparse("http://[::1]/p?q")._replace(query="").geturl(), os.path.relpath("a/b/c.py", "a"),
        datetime.datetime.fromtimestamp(0).hour, datetime.datetime(2030, 1, 1).astimezone().strftime("%z"),
    ]
    """
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert await subflows.run(subflows.Script(script), model=FakeModel()) == [
        {"a": [1]}, "YQ==", "0.3", True, "1/2", "e3b0", "d41d", "é", "LATIN SMALL LETTER A", "%C3%A9",
        "http://[::1]/p", "b/c.py", 9, "+0900",
    ]  # fmt: skip
