import contextlib
import json

import anyio
import httpx
import pytest

import subflows
from subflows.web import reports
from subflows.web.api import MAX_BODY, Api
from subflows.web.guard import Guard
from subflows.web.resumes import Resumes

pytestmark = pytest.mark.anyio

HERE = "http://127.0.0.1:8123"


@contextlib.asynccontextmanager
async def client_of(session):
    """Calls the app in memory: nothing listens on its port."""
    async with anyio.create_task_group() as group:
        api = Api(session, Resumes(group, lambda stored: session.child(session._state.owner)))
        transport = httpx.ASGITransport(Guard(api.app, 8123, "token"))
        async with httpx.AsyncClient(transport=transport, base_url=f"{HERE}/token/api/") as client:
            client.api = api
            yield client
        group.cancel_scope.cancel()


@pytest.fixture
async def session(model, file):
    async with subflows.Session(model, store=file) as session:
        yield session


async def asks(ctx):
    kept = ctx.artifact("page.html", "<script>")
    await ctx.agent("first", "x")
    return [kept["sha256"], (await ctx.ask("ok", "Go on?", bool)).output]


async def paused(session):
    return await session.wait(await session.start(asks), until="paused")


async def test_a_request_needs_the_token_this_host_and_no_other_origin(session):
    id = (await paused(session)).id
    async with client_of(session) as client:
        for method, path in [("GET", ""), ("GET", "api/runs"), ("POST", f"api/runs/{id}/cancel")]:
            for token, headers in [
                ("", {}),
                ("toke/", {}),
                ("tokens/", {}),
                ("tøken/", {}),
                ("token/", {"host": "other.example:8123"}),
                ("token/", {"host": "127.0.0.1:8124"}),
                ("token/", {"origin": "http://other.example"}),
                ("token/", {"origin": "http://127.0.0.1:8124"}),
                ("token/", {"origin": "null"}),
            ]:
                response = await client.request(method, f"{HERE}/{token}{path}", headers=headers)
                assert (response.status_code, list(response.json())) == (403, ["error"])
        for action in ("cancel", "resume", "answer"):
            assert (await client.get(f"runs/{id}/{action}")).status_code == 405
        assert (await client.get(f"runs/{id}", headers={"origin": HERE})).json()["status"] == "paused"

        policy = (await client.get(f"{HERE}/token/")).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'sha256-")
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        artifact = await client.get(f"runs/{id}/artifacts/{session.workflows[id].artifacts['page.html']['sha256']}")
        assert artifact.text == "<script>"
        assert artifact.headers["content-type"] == "application/octet-stream"
        assert artifact.headers["content-disposition"] == "attachment"
        assert artifact.headers["content-security-policy"].endswith("sandbox")


async def test_another_owners_run_is_unknown_on_every_route(session):
    record = await paused(session)
    values = {"id": record.id, "index": 0, "sha256": record.artifacts["page.html"]["sha256"]}
    async with client_of(session.child("someone")) as client:
        assert (await client.get("runs")).json()["runs"] == []
        routes = [route for route in client.api.app.routes if "{id}" in route.path]
        assert len(routes) > 10
        for route in routes:
            response = await client.request(min(route.methods), f"{HERE}/token{route.path.format(**values)}")
            assert response.status_code == 404, route.path
    assert record.status == "paused"


async def test_runs_jobs_and_events_are_filtered_and_paged(model, store):
    async def inner(ctx, names):
        for name in names:
            ctx.log(name)
            await ctx.agent(name, "x")

    async def odd(ctx):
        await ctx.wait([ctx.workflow("a", inner, ["src/x.py", "fail"]), ctx.workflow("b", inner, ["\ud800"])])
        await ctx.agent("docs/last", "x")
        return float("nan")

    async with subflows.Session(model, store=store) as session, client_of(session) as client:

        async def get(path, /, **query):
            return json.loads((await client.get(path, params=query)).text, parse_constant=pytest.fail)

        async def jobs(**query):
            return [(job["depth"], job["name"]) for job in (await get("runs/workflow-1/jobs", **query))["jobs"]]

        await session.run(odd)
        for _ in range(3):
            await session.run(inner, ["p", "q"])
        await paused(session)
        first = await get("runs", limit=2, name="INN")
        second = await get("runs", limit=2, name="INN", before=first["next"])
        assert [run["id"][-1] for run in first["runs"] + second["runs"]] == ["4", "3", "2"]
        assert second["next"] is None
        (waiting,) = (await get("runs", status="paused"))["runs"]
        assert waiting["questions"] == [{"name": "ok", "text": "Go on?", "schema": {"type": "boolean"}}]
        assert (await get("runs/workflow-5"))["jobs"]["waiting"] == 1

        tree = [(0, "a"), (1, "src/x.py"), (1, "fail"), (0, "b"), (1, "\ud800"), (0, "docs/last")]
        assert await jobs() == tree
        assert await jobs(offset=2, limit=2) == tree[2:4]
        assert await jobs(fold="0") == [tree[0], *tree[3:]]
        assert await jobs(status="failed") == [tree[0], tree[2]]
        assert await jobs(path="X.PY") == tree[:2]
        assert [job["name"] for job in (await get("runs/workflow-2/jobs", offset=1))["jobs"]] == ["q"]
        assert await get("runs/workflow-1/values") == {"input": None, "result": "NaN"}

        seen, after = [], 0
        while (found := await get("runs/workflow-1/events", after=after, limit=4))["events"]:
            seen, after = seen + found["events"], found["next"]
        async with subflows.Session(model, store=store) as other:
            stored = [event.type async for event in other.events("workflow-1")]
        assert [(event["number"], event["type"]) for event in seen] == list(enumerate(stored, 1))
        logs = await get("runs/workflow-1/events", type="log")
        assert logs == {"events": [event for event in seen if event["type"] == "log"], "next": len(seen)}


async def test_a_completed_run_with_a_failed_job_is_resumed(session, model):
    await session.run(subflows.Script('await ctx.wait([ctx.agent("a", "x"), ctx.agent("fail", "x")])\nreturn 1'))
    async with client_of(session) as client:
        assert (await client.get("runs/workflow-1")).json()["resumable"]
        assert (await client.post("runs/workflow-1/resume")).json()["attempt"] == 2
        await session.wait("workflow-1")
    assert model.paths[2:] == ["fail"]


async def test_a_parked_script_is_answered_resumed_and_streamed(monkeypatch, model, file):
    script = subflows.Script('return (await ctx.ask("n", "How many?", {"type": "integer"})).output')
    async with subflows.Session(model, store=file) as session:
        id = (await session.wait(await session.start(script), until="paused")).id
    async with subflows.Session(model, store=file) as session, client_of(session) as client:
        refused = await client.post(f"runs/{id}/answer", json={"name": "n", "value": "three"})
        assert (refused.status_code, "still open" in refused.json()["error"]) == (400, True)
        run = (await client.post(f"runs/{id}/answer", json={"name": "n", "value": 3})).json()
        assert (run["status"], run["questions"], run["resumable"]) == ("paused", [], True)
        assert (await client.post(f"runs/{id}/resume")).json()["attempt"] == 2
        assert (await session.wait(id)).result == 3

        run_report = reports.details

        def last_report(*arguments):
            client.api.closing = True
            return run_report(*arguments)

        monkeypatch.setattr(reports, "details", last_report)
        stream = await client.get(f"runs/{id}/stream")
        assert json.loads(stream.text.partition("data: ")[2])["status"] == "completed"


@pytest.mark.filterwarnings("ignore:.*ByteStream.__aiter__")  # httpx leaves a refused body unclosed
async def test_a_bad_request_is_told_why(session):
    id = (await paused(session)).id
    async with client_of(session) as client:
        for path, body, status, words in [
            ("runs?status=lost", None, 400, "Choose from"),
            ("runs?limit=1001", None, 400, "from 1 to 1000"),
            ("runs?before=x", None, 400, "workflow-1"),
            ("runs/3", None, 404, "unknown run"),
            (f"runs/{id}/jobs?offset=-1", None, 400, "whole number"),
            (f"runs/{id}/jobs/{10**30}", None, 400, "whole number"),
            (f"runs/{id}/jobs/9", None, 404, "no job 9"),
            (f"runs/{id}/events?type=%00", None, 400, "types of events"),
            (f"runs/{id}/artifacts/0", None, 404, "no such artifact"),
            (f"runs/{id}/answer", b"\xff", 400, "not JSON"),
            (f"runs/{id}/answer", b"[" * 100_000, 400, "not JSON"),
            (f"runs/{id}/answer", b"[]", 400, '"value"'),
            (f"runs/{id}/answer", b'{"name": "no", "value": 1}', 400, "'ok'"),
            (f"runs/{id}/answer", b" " * (MAX_BODY + 1), 413, "shorter"),
            (f"runs/{id}/resume", b"", 400, "already running"),
        ]:
            response = await client.request("GET" if body is None else "POST", path, content=body)
            assert response.status_code == status, path
            assert words in response.json()["error"]
        assert (await client.post(f"runs/{id}/cancel")).json()["resumable"] is False
        assert "Pass it in again" in (await client.post(f"runs/{id}/resume")).json()["error"]


async def test_a_question_that_is_answered_while_its_run_is_read_is_shown_once(model, file, session):
    async with subflows.Session(model, store=file) as first:
        id = (await paused(first)).id
    stored = await subflows.session.parts_of(session).backend.store.run(None, id)
    before = stored.question_rows()
    stored.question_rows = lambda limit: before
    await session.answer(id, "ok", True)
    shown = reports.summary(stored)
    assert (shown["questions"], [each["name"] for each in shown["answered"]]) == ([], ["ok"])


async def test_an_answer_gives_only_the_first_questions_and_counts_the_rest(model, file):
    async def review(ctx):
        await ctx.wait([ctx.ask(f"row-{number}", "Right?", bool) for number in range(30)])

    async with subflows.Session(model, store=file) as first:
        id = (await first.wait(await first.start(review), until="paused")).id
    async with subflows.Session(model, store=file) as session, client_of(session) as client:
        run = (await client.post(f"runs/{id}/answer", json={"name": "row-0", "value": True})).json()
        assert [each["name"] for each in run["questions"]] == [f"row-{number}" for number in range(1, 21)]
        assert (run["open_questions"], run["states"]["waiting"], run["states"]["answered"]) == (29, 29, 1)
        assert len((await client.get(f"runs/{id}")).json()["questions"]) == 29
