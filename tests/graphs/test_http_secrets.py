import json

import pytest

from subflows import Graph, Session, UsageError
from subflows.core.fingerprints import digest_value
from subflows.graphs.http import Hosts
from subflows.testing import FakeModel
from tests.graphs.shapes import chain, node
from tests.graphs.test_http import reply, replying
from tests.graphs.test_patches import add, patching

pytestmark = pytest.mark.anyio


def fetching(url, *before, id="get", options=None):
    url = url.replace("//", "//ann:planted-password@") + "/rows?api_key=planted-query&page=2"
    get = node(id, "http", options, url=url, headers={"Authorization": "Bearer planted-header", "Accept": "text/csv"})
    return Graph(chain(*before, get), allow_hosts=["127.0.0.1"])


async def all_that_is_kept(session, id, folder):
    record = await session.wait(id)
    events = [event.data async for event in session.events(id)]
    stored = b"".join(file.read_bytes() for file in folder.iterdir() if file.name in ("runs.db", "runs.db-wal"))
    return f"{record.result} {record.error} {events} {stored.decode('latin-1')}"


@pytest.mark.parametrize("answer", [b"", reply(401, "Link: /rows?api_key=planted-query", body=b"planted-header?")])
async def test_no_secret_is_kept_of_a_request_that_fails_or_is_quoted(answer, tmp_path):
    with replying(answer) as (url, seen):
        async with Session(FakeModel(), store=tmp_path / "runs.db") as session:
            id = await session.start(fetching(url, options={"retry": {"max_attempts": 2}}))
            kept = await all_that_is_kept(session, id, tmp_path)
    assert seen[0][0] == "GET /rows?api_key=planted-query&page=2"
    assert ("planted" in kept, "api_key=[hidden]&page=2" in kept) == (False, True)


async def test_a_url_that_cannot_be_read_is_not_quoted():
    with pytest.raises(UsageError, match="%2F") as refusal:
        Hosts("127.0.0.1").check("http://ann:planted/password@127.0.0.1/")
    assert "planted" not in str(refusal.value)


def test_a_requests_fingerprint_is_that_of_its_plain_arguments():
    for body in (None, {"b": [1.5, None], "password": "planted-body"}):
        request = ("GET", "http://ann:planted@host/", {"X-Key": "planted"}, body, 30)
        assert digest_value(Hosts(()).step(*request)[1:]) == digest_value(request)


async def test_a_resume_takes_the_secrets_from_the_saved_graph(tmp_path):
    def session_with(graph):
        return Session(FakeModel(), store=tmp_path / "runs.db", saved={"sync": graph})

    with replying(b"", reply()) as (url, seen):
        graph = fetching(url)
        async with session_with(graph) as session:
            id = (await session.wait(await session.start(graph))).id
        async with session_with(fetching(f"{url}/v2", id="other")) as session:
            with pytest.raises(UsageError, match="secrets are not stored"):
                await session.resume(id)
        async with session_with(graph) as session:
            assert (await session.wait(await session.resume(id))).status == "completed"
            assert "planted" not in await all_that_is_kept(session, id, tmp_path)
    assert [(line, dict(headers)) for line, headers, _ in seen] == [(seen[0][0], dict(seen[0][1]))] * 2


async def test_a_patch_can_read_no_secret_and_loses_none(tmp_path):
    copy = {"op": "copy", "from": "/nodes/1/config/url", "path": "/nodes/2/config/prompt"}
    edges = [add("edges", {"from": "planner", "to": "new"})]
    model = FakeModel(patching([add("nodes", node("new")), copy, *edges]))
    with replying(reply()) as (url, seen):
        async with Session(model, store=tmp_path / "runs.db") as session:
            id = await session.start(fetching(url, node("planner", can_patch=True)))
            kept = await all_that_is_kept(session, id, tmp_path)
    assert "ann:[hidden]@" in model.requests[-1].prompt + model.requests[-2].prompt
    assert "planted" not in kept + json.dumps([request.messages for request in model.requests])
    assert '"Authorization": "(hidden)"' in model.requests[0].prompt
    assert (seen[0][0], seen[0][1]["Accept"]) == ("GET /rows?api_key=planted-query&page=2", "text/csv")
