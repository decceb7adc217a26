"""A reply's citations, and the calls that its provider ran, in each format."""

import json

import pytest

from subflows import Citation
from subflows.models.protocol import ProviderCall
from tests.models.servers import Raw
from tests.models.test_charges import OK, SEARCH, claude, direct, gpt, use
from tests.models.test_chat_replies import OBJECT, answer_to, delta, event, used, whole
from tests.models.test_litellm_formats import AWS, bedrock, frame, named
from tests.models.test_sdk_models import events, message, response, text

pytestmark = pytest.mark.anyio

URL = "https://example.com/a"


def said(words, *annotations, **fields):
    content = [{"type": "output_text", "text": words, "annotations": annotations}]
    return {"type": "message", "content": content, **fields}


async def test_claudes_paused_turn_has_its_calls_and_the_citations_that_have_an_address():
    page = {"url": URL, "content": {"title": "Page"}}
    cited = [
        {"url": URL, "title": None, "cited_text": "One."},
        {"url": URL, "title": None, "cited_text": "One."},
        {"document_title": "Page", "cited_text": "Two."},
        {"document_title": "attached.pdf", "cited_text": "Three."},
        {"source": "javascript:alert(1)"},
    ]
    answer = message(
        use("web_search", input={"query": "é"}),
        {"type": "web_search_tool_result", "tool_use_id": "web_search", "content": {"error_code": "unavailable"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "earlier", "content": page},
        use("look", type="mcp_tool_use", server_name="docs"),
        text("So far") | {"citations": cited},
        reason="pause_turn",
    )
    reply = await answer_to(claude(), answer)
    assert (reply.finish, reply.text, list(reply.tool_calls)) == ("paused", "So far", [])
    assert reply.citations == (Citation(URL, "", "One."), Citation(URL, "Page", "Two."))
    failed = ProviderCall("web_search", '{"query": "é"}', "unavailable")
    assert reply.provider_calls == (failed, ProviderCall("docs.look"))


async def test_a_reply_that_is_cut_off_in_a_search_is_too_long_and_not_broken():
    answer = events(
        {"type": "content_block_start", "index": 0, "content_block": use("web_search")},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": '{"que'}},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
    )
    assert (await answer_to(claude(), answer)).finish == "length"


async def test_only_the_tools_that_openai_ran_are_its_calls():
    for_the_client = [{"type": "shell_call"}, {"type": "tool_search_call", "execution": "client"}]
    failed = {"type": "code_interpreter_call", "status": "incomplete", "code": "1"}
    notes = ({"url": URL, "title": "T", "start_index": 3, "end_index": 7}, {"file_id": "f"}, None)
    reply = await answer_to(gpt(), response(SEARCH, *for_the_client, failed, said("It rose.", *notes)))
    assert (reply.finish, reply.citations) == ("stop", (Citation(URL, "T", "rose"),))
    assert reply.provider_calls == (
        ProviderCall("web_search", json.dumps(SEARCH["action"])),
        ProviderCall("code_interpreter", '{"code": "1"}', "incomplete"),
    )
    assert (await answer_to(gpt(), response(OK))).provider_calls == ()


@pytest.mark.parametrize(
    ("messages", "schema", "answer"),
    [
        ([said('{"n": 1'), said('{"n": 12}')], OBJECT, '{"n": 12}'),
        ([said('{"n": 1', status="incomplete"), said('{"n": 12}')], OBJECT, '{"n": 12}'),
        ([said('{"n": 1'), said("2}")], OBJECT, '{"n": 12}'),
        ([said('{"n": 1}'), said('{"n": 2}')], OBJECT, '{"n": 1}{"n": 2}'),  # neither is known to be the answer
        ([said('{"n": 1'), said('{"n": 12}')], None, '{"n": 1{"n": 12}'),
    ],
)
async def test_a_whole_answer_takes_the_place_of_a_broken_one(messages, schema, answer):
    reply = await answer_to(gpt(), response(*messages), output_schema=schema)
    assert (reply.finish, reply.text.replace(" ", "")) == ("stop", answer.replace(" ", ""))


@pytest.mark.parametrize(
    "piece",
    [
        delta(annotations=[{"url_citation": {"url": URL, "title": "T", "content": "Up."}}, {"type": "file"}]),
        event(citations=[URL], search_results=[{"url": URL, "title": "T", "snippet": "Up."}, {"url": f"{URL}/b"}]),
        event(web_search=[{"link": URL, "title": "T", "content": "Up."}]),
    ],
    ids=["annotations", "Perplexity", "Z.ai"],
)
async def test_the_chat_formats_sources_are_read(piece):
    reply = await answer_to(direct, whole(piece, delta(content="It rose."), piece))
    assert (reply.citations, reply.provider_calls) == ((Citation(URL, "T", "Up."),), (ProviderCall("web_search"),))


async def test_odd_notes_do_not_cost_a_reply():
    odd = [delta(content="Hi.", annotations="?", executed_tools=[1]), event(citations=[{}, 3], search_results=7)]
    reply = await answer_to(direct, whole(*odd, usage=used(num_search_queries="many")))
    assert (reply.text, reply.citations, reply.provider_calls) == ("Hi.", (), ())


async def test_bedrocks_own_search_is_no_call_of_the_agents():
    opening, words, *ending = bedrock("end_turn")
    start = {"toolUse": {"name": "nova_grounding", "toolUseId": "t1", "type": "server_tool_use"}}
    frames = [
        opening,
        frame("contentBlockStart", contentBlockIndex=1, start=start),
        frame("contentBlockDelta", contentBlockIndex=1, delta={"toolUse": {"input": '{"query": "news"}'}}),
        frame("contentBlockStop", contentBlockIndex=1),
        words,
        frame("contentBlockDelta", contentBlockIndex=2, delta={"citation": {"location": {"web": {"url": URL}}}}),
        *ending,
    ]
    model = named("bedrock/converse/us.amazon.nova-2-lite-v1:0", **AWS)
    reply = await answer_to(model, Raw(frames, "application/vnd.amazon.eventstream"))
    assert (reply.tool_calls, reply.provider_calls) == ([], (ProviderCall("web_search", '{"query": "news"}'),))
    assert reply.citations == (Citation(URL, "", "Hi."),)
    assert (reply.usage.cost, reply.usage.cost_known) == (pytest.approx(10 * 3.3e-7 + 5 * 2.75e-6), False)


async def test_geminis_grounding_is_gathered_from_the_whole_stream():
    def chunk(part, **fields):
        return f"data: {json.dumps({'candidates': [{'content': {'parts': [part]}, **fields}]})}\n\n".encode()

    search = {"toolType": "GOOGLE_SEARCH_WEB", "id": "s"}
    first = {"webSearchQueries": ["news"], "groundingChunks": [{"web": {"uri": f"{URL}/b"}}], "groundingSupports": []}
    second = {
        "groundingChunks": [{"web": {"uri": URL, "title": "T"}}],
        "groundingSupports": [{"segment": {"text": "It rose."}, "groundingChunkIndices": [1, 9]}],
    }
    pieces = [
        chunk({"toolCall": {**search, "args": {"queries": ["news"]}}, "thoughtSignature": "YQ=="}),
        chunk({"toolResponse": {**search, "response": {}}, "thoughtSignature": "Yg=="}),
        chunk({"text": "It "}, groundingMetadata=first),
        chunk({"text": "rose."}, groundingMetadata=second, finishReason="STOP"),
    ]
    reply = await answer_to(named("gemini/gemini-3-flash-preview"), Raw(pieces))
    assert reply.citations == (Citation(URL, "T", "It rose."),)
    assert reply.provider_calls == (ProviderCall("web_search", '{"query": "news"}'),)
    (kept,) = reply.extra["provider_specific_fields"]["server_side_tool_invocations"]
    assert (kept["id"], kept["thought_signature"], kept["response_thought_signature"]) == ("s", "YQ==", "Yg==")


async def test_coheres_documents_are_cited():
    sources = [{"document": {"url": URL, "title": "T"}}, {"tool_output": {"content": "Up."}}]
    lines = (
        {"type": "message-start", "id": "1", "delta": {"message": {"role": "assistant"}}},
        {"type": "content-delta", "index": 0, "delta": {"message": {"content": {"text": "It rose."}}}},
        {"type": "citation-start", "delta": {"message": {"citations": {"text": "rose", "sources": sources}}}},
        {"type": "message-end", "delta": {"finish_reason": "COMPLETE"}},
    )
    answer = Raw([f"{json.dumps(line)}\n".encode() for line in lines], "application/stream+json")
    reply = await answer_to(named("cohere_chat/command-a-03-2025"), answer)
    assert (reply.citations, reply.usage) == ((Citation(URL, "T", "rose"),), None)
