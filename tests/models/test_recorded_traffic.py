"""Real exchanges with providers, from other projects' test recordings. They are not part of this project."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.servers import Raw
from tests.models.test_charges import claude, direct, gpt
from tests.models.test_chat_replies import answer_to
from tests.models.test_litellm_formats import AWS, named

TRAFFIC = Path(__file__).parents[3] / "shared" / "cases" / "traffic"

pytestmark = pytest.mark.skipif(not TRAFFIC.exists(), reason=f"the recordings are not at {TRAFFIC}")

USING_TOOLS = {"web_search_call", "groundingMetadata", "server_tool_use", "executed_tools"}
CITING = {"web_search_tool_result", "citations", "citation", "url_citation", "annotations", "citationMetadata"}


def with_sources():
    cases = {f"{path.parent.name}/{path.stem}": json.loads(path.read_bytes()) for path in TRAFFIC.glob("*/*.json")}
    return [
        pytest.param(case, id=name)
        for name, case in sorted(cases.items())
        if case["status"] == 200 and (USING_TOOLS | CITING) & set(case["features"])
    ]


async def reply_to(case):
    name, kind = case["model"], case["headers"]["content-type"]
    body = base64.b64decode(case["body_base64"]) if "body_base64" in case else case["body"].encode()
    if case["format"] == "gemini" and not body.lstrip().startswith(b"data:"):
        body, kind = f"data: {json.dumps(json.loads(body))}\n\n".encode(), "text/event-stream"
    models = {
        "messages": claude(name),
        "responses": gpt(name),
        "chat": direct,
        "gemini": named(f"gemini/{name}"),
        "converse": named(f"bedrock/converse/{name}", **AWS),
    }
    return await answer_to(models[case["format"]], Raw([body], kind))


def test_every_recording_is_read_as_its_provider_meant_it():
    command = [sys.executable, TRAFFIC / "replay.py", TRAFFIC]
    done = subprocess.run(command, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("case", with_sources())
async def test_recorded_searches_are_calls_and_their_sources_are_citations(case):
    reply, expected = await reply_to(case), case["expected"]
    assert [call.name for call in reply.tool_calls] == [call["name"] for call in expected["tool_calls"]]
    assert all(isinstance(json.loads(call.arguments), dict) for call in reply.provider_calls)
    is_deferred = case["format"] == "messages" and "server_tool_use" not in case["features"]  # the last reply's call
    waiting = expected["status"] == "paused"  # its last search runs in the next request
    if expected.get("searches") and not is_deferred:
        assert [call.name for call in reply.provider_calls].count("web_search") == expected["searches"] + waiting
    if USING_TOOLS & set(case["features"]):
        assert reply.provider_calls
    assert {citation.url for citation in reply.citations} == cited_in(case)


def cited_in(case):
    """The addresses that a recording cites, found without regard to its format's structure."""
    found, decoder = set(), json.JSONDecoder(object_hook=lambda fields: found.update(cited_by(fields)) or fields)
    body = case.get("body") or base64.b64decode(case["body_base64"]).decode(errors="replace")
    end = 0
    while opening := re.compile(r'{\s*"').search(body, end):
        _, end = decoder.raw_decode(body, opening.start())
    return {url for url in found if isinstance(url, str) and url.startswith("http")}


def cited_by(fields):
    if fields.get("type") in ("web_search_result_location", "url_citation"):
        yield fields.get("url_citation", fields).get("url")
    for cited in fields.get("citations") or ():
        yield cited.get("uri") if isinstance(cited, dict) else cited
    if "location" in fields and isinstance(fields["location"], dict):
        yield fields["location"].get("web", {}).get("url")
    for support in fields.get("groundingSupports", ()):
        for index in support["groundingChunkIndices"]:
            yield fields["groundingChunks"][index].get("web", {}).get("uri")
