"""What litellm loses of the formats that it translates: the provider's own tools, its sources, and its bill."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from subflows.models.pricing.counts import Counts, count_at, value_at
from subflows.models.protocol import ProviderCall
from subflows.models.search import WEB_SEARCH
from subflows.models.wire.requests import PROVIDERS_FIELDS
from subflows.models.wire.sources import Source, objects_in, paid_uses, provider_call


class Notes:
    """Taken from a reply's events as they come. This base is for a format that has nothing to note."""

    def __init__(self) -> None:
        self.sources: list[Source] = []

    def take(self, data: dict[str, Any]) -> None:
        pass

    def calls(self) -> list[ProviderCall]:
        return []

    def is_providers(self, call_id: str) -> bool:
        """Whether a call that litellm passes on is one that the provider has run."""
        return False

    def extra(self) -> dict[str, Any]:
        """The fields by which litellm gives the provider its own calls back."""
        return {}

    def counts(self, litellms: Counts | None) -> Counts | None:
        return litellms


class GeminiNotes(Notes):
    """A tool shows in the parts only if the request asks for that, and in the metadata only if the answer used it."""

    _FREE_TOOLS = ("code_execution", "file_search", "url_context")

    def __init__(self) -> None:
        super().__init__()
        self._queries: dict[str, None] = {}
        self._calls: list[ProviderCall] = []
        self._chunks: list[dict[str, Any]] = []  # supports count them through the whole stream
        self._signed: dict[object, dict[str, Any]] = {}  # each call with its result, as litellm takes them back
        self._pages: dict[object, ProviderCall] = {}
        self._tier: str | None = None

    def take(self, data: dict[str, Any]) -> None:
        if tier := value_at(data, "usageMetadata.serviceTier") or value_at(data, "usageMetadata.trafficType"):
            self._tier = str(tier).lower().removeprefix("on_demand_").removeprefix("traffic_type_")
        for candidate in objects_in(data.get("candidates"))[:1]:
            for part in objects_in(value_at(candidate, "content.parts")):
                self._take_part(part)
                self._keep(part)
            if isinstance(grounding := candidate.get("groundingMetadata"), dict):
                self._take_grounding(grounding)
            for page in objects_in(value_at(candidate, "urlContextMetadata.urlMetadata")):
                url, status = page.get("retrievedUrl"), str(page.get("urlRetrievalStatus"))
                error = None if status.endswith("SUCCESS") else status
                self._pages[url] = provider_call("url_context", {"url": url}, error)
            if isinstance(quoted := candidate.get("citationMetadata"), dict):
                for source in objects_in(quoted.get("citationSources") or quoted.get("citations")):
                    self.sources.append((source.get("uri"), source.get("title"), ""))

    def _take_part(self, part: dict[str, Any]) -> None:
        match part:
            case {"toolCall": {"toolType": str(kind)} as call} if kind.startswith("GOOGLE_SEARCH"):
                self._take_queries(value_at(call, "args.queries"))
            case {"toolCall": {"toolType": str(kind)} as call}:
                self._calls.append(provider_call(kind.lower(), value_at(call, "args")))
            case {"executableCode": {"code": code}}:
                self._calls.append(provider_call("code_execution", {"code": code}))
            case {"codeExecutionResult": {"outcome": str(outcome)}} if outcome != "OUTCOME_OK" and self._calls:
                self._calls[-1].error = outcome

    def _keep(self, part: dict[str, Any]) -> None:
        match part:
            case {"toolCall": dict(use)}:
                fields, signature = {"args": use.get("args")}, "thought_signature"
            case {"toolResponse": dict(use)}:
                fields, signature = {"response": use.get("response")}, "response_thought_signature"
            case _:
                return
        fields |= {signature: part.get("thoughtSignature"), "id": use.get("id"), "tool_type": use.get("toolType")}
        known = self._signed.setdefault(use.get("id"), {})
        known |= {name: value for name, value in fields.items() if value is not None}

    def extra(self) -> dict[str, Any]:
        if not self._signed:
            return {}
        return {PROVIDERS_FIELDS: {"server_side_tool_invocations": list(self._signed.values())}}

    def _take_queries(self, queries: object) -> None:
        if isinstance(queries, list):
            self._queries |= dict.fromkeys(query for query in queries if isinstance(query, str) and query)

    def _take_grounding(self, grounding: dict[str, Any]) -> None:
        self._take_queries(grounding.get("webSearchQueries"))
        self._take_queries(grounding.get("imageSearchQueries"))
        chunks = objects_in(grounding.get("groundingChunks"))
        if chunks[: len(self._chunks)] == self._chunks:  # it sent them all again
            self._chunks = []
        self._chunks += chunks
        for support in objects_in(grounding.get("groundingSupports")):
            for index in support.get("groundingChunkIndices") or ():
                if isinstance(index, int) and 0 <= index < len(self._chunks):
                    self._cite(self._chunks[index], value_at(support, "segment.text"))
        if "groundingSupports" not in grounding:  # as with an answer in JSON
            for chunk in chunks:
                self._cite(chunk, "")

    def _cite(self, chunk: dict[str, Any], text: object) -> None:
        for source in objects_in(list(chunk.values())):  # under `web`, `maps` or `retrievedContext`
            self.sources.append((source.get("uri"), source.get("title"), text))

    def calls(self) -> list[ProviderCall]:
        calls = [provider_call(WEB_SEARCH, {"query": query}) for query in self._queries]
        calls += [call for call in self._calls if call.name != "url_context" or not self._pages]
        for field, tool in (("maps", "google_maps"), ("retrievedContext", "file_search")):
            if any(field in chunk for chunk in self._chunks) and all(call.name != tool for call in calls):
                calls.append(ProviderCall(tool))
        return [*calls, *self._pages.values()]

    def counts(self, litellms: Counts | None) -> Counts | None:
        return litellms and replace(litellms, uses=paid_uses(self.calls(), self._FREE_TOOLS), service_tier=self._tier)


class BedrockNotes(Notes):
    def __init__(self) -> None:
        super().__init__()
        self._uses: dict[object, tuple[str, str, list[str]]] = {}  # by block: its id, its name, and its input's pieces
        self._failed: set[str] = set()
        self._text: list[str] = []  # since the last citation
        self._cited = ""
        self._tier: str | None = None

    def take(self, data: dict[str, Any]) -> None:
        block = data.get("contentBlockIndex")
        match data:
            case {"delta": {"text": str(text)}}:
                self._text.append(text)
            case {"start": {"toolUse": {"type": "server_tool_use", "toolUseId": str(id), "name": str(name)}}}:
                self._uses[block] = (id, WEB_SEARCH if name == "nova_grounding" else name, [])
            case {"delta": {"toolUse": {"input": str(piece)}}} if block in self._uses:
                self._uses[block][2].append(piece)
            case {"start": {"toolResult": {"status": "error", "toolUseId": str(id)}}}:
                self._failed.add(id)
            case {"delta": {"citation": dict(citation)}}:
                self._take_citation(citation)
            case {"serviceTier": {"type": str(tier)}}:
                self._tier = tier

    def _take_citation(self, citation: dict[str, Any]) -> None:
        self._cited = "".join(self._text).strip() or self._cited
        self._text.clear()
        url = value_at(citation, "location.web.url") or citation.get("source")
        passage = "".join(str(part.get("text", "")) for part in objects_in(citation.get("sourceContent")))
        self.sources.append((url, citation.get("title"), passage or self._cited))

    def calls(self) -> list[ProviderCall]:
        return [
            provider_call(name, "".join(pieces), "failed" if id in self._failed else None)
            for id, name, pieces in self._uses.values()
        ]

    def is_providers(self, call_id: str) -> bool:
        return any(id == call_id for id, _, _ in self._uses.values())

    def counts(self, litellms: Counts | None) -> Counts | None:
        return litellms and replace(litellms, uses=paid_uses(self.calls()), service_tier=self._tier)


class CohereNotes(Notes):
    def __init__(self) -> None:
        super().__init__()
        self._usage: object = None

    def take(self, data: dict[str, Any]) -> None:
        if data.get("type") == "message-end":
            self._usage = value_at(data, "delta.usage")
        elif data.get("type") == "citation-start":
            citation = value_at(data, "delta.message.citations")
            for source in objects_in(value_at(citation, "sources")):
                fields = source.get("document") or source.get("tool_output")
                self.sources.append((value_at(fields, "url"), value_at(fields, "title"), value_at(citation, "text")))

    def counts(self, litellms: Counts | None) -> Counts | None:
        """Cohere bills fewer tokens than its model reads, since its own preamble is free."""
        usage = self._usage
        read = count_at(usage, "tokens.input_tokens", "billed_units.input_tokens")
        if not read:
            return None
        billed = Counts(
            count_at(usage, "billed_units.input_tokens", "tokens.input_tokens"),
            count_at(usage, "billed_units.output_tokens", "tokens.output_tokens"),
        )
        return Counts(
            read,
            count_at(usage, "tokens.output_tokens", "billed_units.output_tokens"),
            cache_read=count_at(usage, "cached_tokens"),
            reasoning=count_at(usage, "tokens.reasoning_tokens"),
            billed=(billed,),
        )


def notes_for(name: str, data: dict[str, Any]) -> Notes | None:
    """By a response's first event, if it is of a format that we know."""
    if data.keys() & {"candidates", "promptFeedback"}:
        return GeminiNotes()
    if name == "messageStart" or "stopReason" in data:
        return BedrockNotes()
    if data.get("type") == "message-start":
        return CohereNotes()
    return Notes() if "done" in data else None  # Ollama
