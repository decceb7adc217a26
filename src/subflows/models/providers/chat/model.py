"""Servers that speak OpenAI's chat format, called directly."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing, suppress
from typing import Any, Literal
from urllib.parse import SplitResult, urlsplit

import aiohttp
import anyio

from subflows.core.errors import ProviderError, SetupError, UsageError
from subflows.core.fingerprints import digest
from subflows.core.usage import Usage
from subflows.models.pricing.prices import Prices
from subflows.models.protocol import ModelInfo, Reply, Request, Resources
from subflows.models.providers.chat.stream import ChatStream, Counts, Piece
from subflows.models.providers.remote import RemoteModel, Watch, lowest_cap
from subflows.models.wire import endings, quirks, requests
from subflows.models.wire.failures import Failures, worth_another_try
from subflows.models.wire.loop import LoopThread, is_on_asyncio
from subflows.models.wire.proxies import proxy_for
from subflows.models.wire.streams import ReplyTooLarge, StreamError

_OPENAI = "api.openai.com"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_INSTEAD = {
    "api_base": "base_url",
    "timeout": "stall_timeout",
    "input_cost_per_token": "price",
    "output_cost_per_token": "price",
}
_LONGEST_ERROR = 1 << 20
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 4  # uvicorn and llama.cpp hang up after 5, and a request sent just then would be lost
_SECONDS_AFTER_DONE = 1


class OpenAICompatible(RemoteModel):
    """A model on vLLM, llama.cpp, Ollama, OpenAI or a gateway, at a small part of litellm's cost per call.

    Args:
        name: The model's name on that server.
        base_url: The address before `/chat/completions`, such as `"http://localhost:8000/v1"`.
        api_key: By default `SUBFLOWS_API_KEY`, if set. `OPENAI_API_KEY` is only ever sent to OpenAI.
        **options: `price`, `requests_per_minute`, `tokens_per_minute`, `fallbacks`, `stall_timeout`, `model_info`,
            `extra_headers` and `extra_body`, as on `LiteLLM`. Any other, such as `temperature`, goes in each request.
    """

    def __init__(self, name: str, *, base_url: str, api_key: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        for option in _INSTEAD.keys() & options:
            raise UsageError(f"OpenAICompatible has no option {option!r}. Use {_INSTEAD[option]}.")
        address = _address(base_url)
        host = address.hostname or ""
        self._server = quirks.server_at(host)
        self._is_openai = self._server.is_openai
        self._binds_thinking = quirks.family_of(name).binds_thinking
        self.served_by = self._server.provider or "custom"
        path = f"{address.path.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._url = address._replace(path=path, fragment="").geturl()
        self._proxy = None if host in _LOOPBACK else proxy_for(host, address.scheme)

        fields = {option: value for option, value in self._options.items() if value is not None}
        self._info = _mapping(fields, "model_info")
        if api_key is None:
            api_key = os.environ.get("SUBFLOWS_API_KEY") or (os.getenv("OPENAI_API_KEY") if host == _OPENAI else None)
        self._headers = _headers(api_key, _mapping(fields, "extra_headers"), address)
        self._lacks_key = host == _OPENAI and "authorization" not in self._headers
        fields.update(_mapping(fields, "extra_body"))
        try:
            self._fields = {"stream_options": {"include_usage": True}, **json.loads(json.dumps(fields))}
        except (TypeError, ValueError) as error:
            raise UsageError(f"a model's options are sent as JSON, and one can't be: {error}.") from None
        secrets = {**self._options, "api_key": api_key, "base_url": base_url, "proxy": self._proxy}
        self._failures = Failures(address.netloc.rpartition("@")[2], name, secrets)
        known_at = f"{address.scheme}://{host}{address.path}"
        self._prices = Prices(
            name, base_url=known_at, given=self.given_price, service_tier=fields.get("service_tier"), options=fields
        )

    @property
    def own_server(self) -> bool:
        return True

    @property
    def quota_id(self) -> str:
        return digest(repr((self.name, self._url, sorted(self._headers.items()))))

    async def info(self, resources: Resources) -> ModelInfo:
        get = self._info.get
        return ModelInfo(
            await self._prices.highest(),
            lowest_cap(self._fields, get("max_output_tokens")),
            get("max_input_tokens") or await self._prices.context_tokens(),
            usual_price=await self._prices.usual(),
            images=bool(get("supports_vision", True)),  # a server that has no vision says so
            pdfs=bool(get("supports_pdf_input", self._is_openai)),
            billing=await self._prices.billing(),
        )

    async def complete(self, request: Request) -> Reply:
        if self._lacks_key:
            raise SetupError(f"{self.name} needs an API key: set OPENAI_API_KEY, or pass api_key=.")
        tool_dialect: Literal["openai", "plain"] = "openai" if self._is_openai else "plain"
        server = self._server
        exchange = requests.Exchange(
            request,
            self.name,
            self._mode(request),
            "openai",
            tool_dialect,
            server=server,
            translated=False,
            binds_thinking=self._binds_thinking,
        )
        body = json.dumps(self._body(request, exchange), separators=(",", ":")).encode()
        stream, outcome = await self._exchange(request, body, exchange.tool_names)
        usage = await self._usage(stream)
        if isinstance(outcome, ProviderError):
            if adapted := quirks.adapted(server, outcome, sent_schema=exchange.mode == "native"):
                self._server = adapted
                raise worth_another_try(outcome)
            outcome.usage = usage
            raise outcome
        outcome.usage = usage
        endings.check_prompt_was_read(request, usage, self.name, is_ollama=stream.is_ollama)
        endings.recover_answer(outcome, request, stream.reasoning)
        return exchange.restore(outcome)

    async def _exchange(
        self, request: Request, body: bytes, tools: Collection[str]
    ) -> tuple[ChatStream, Reply | ProviderError]:
        client = request.resources.get(_Client)
        if client.thread is None:
            stream = ChatStream(request.stream, tools)
            return stream, await self._call(client, body, stream)

        async def call(send: Callable[[Piece], None]) -> tuple[ChatStream, Reply | ProviderError]:
            stream = ChatStream(lambda kind, text: send((kind, text)), tools)
            return stream, await self._call(client, body, stream)

        return await client.thread.run(call, lambda piece: request.stream(*piece))

    async def _usage(self, stream: ChatStream) -> Usage | None:
        if (counts := Counts.of(stream.usage)) is None:
            return None
        return await self._prices.usage(
            counts.input,
            counts.output,
            cache_read=counts.cache_read,
            cache_write=counts.cache_write,
            reasoning=counts.reasoning,
            reported_cost=counts.cost,
            service_tier=stream.service_tier,
        )

    def _mode(self, request: Request) -> requests.Mode:
        # Most servers hold the whole reply to the schema, which rules out calling a tool first.
        takes_schema = self._server.takes_schema and self._info.get("supports_response_schema", True)
        if takes_schema and (self._is_openai or not request.tools):
            return "native"
        return "tool" if request.tools or self._info.get("supports_function_calling", True) else "instruction"

    def _body(self, request: Request, exchange: requests.Exchange) -> dict[str, Any]:
        body = {**self._fields, **exchange.body(show_schema=not self._is_openai), "model": self.name, "stream": True}
        body.update(request.sampling or {})
        if request.reasoning is not None:
            body["reasoning_effort"] = request.reasoning
        if request.max_output_tokens is not None:
            cap = lowest_cap(body, request.max_output_tokens, self._info.get("max_output_tokens"))
            # OpenAI's reasoning models refuse the older name, and Ollama ignores the newer.
            field = "max_completion_tokens" if self._is_openai or "max_completion_tokens" in body else "max_tokens"
            body.pop("max_tokens", None)
            body[field] = cap
        if "tools" not in body:
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)
        return body

    async def _call(self, client: _Client, body: bytes, stream: ChatStream) -> Reply | ProviderError:
        """A failure is returned, not raised, so that it has no `__context__`, whose text may quote a key."""
        failures = self._failures
        try:
            async with (
                Watch(self.stall_timeout) as watch,
                client.session().post(
                    self._url, data=body, headers=self._headers, proxy=self._proxy, allow_redirects=False
                ) as response,
            ):
                await self._read(response, stream, watch)
            return stream.reply()
        except ProviderError as error:
            return error
        except (ReplyTooLarge, StreamError) as error:
            return failures.of_stream(error, began=stream.reader.kept > 0)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            return failures.unreachable(str(error))
        except aiohttp.InvalidURL:
            return failures.unsent("its address, or the proxy's, is not valid")
        except TimeoutError:
            return failures.stalled()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError) as error:
            return failures.broken(str(error))

    async def _read(self, response: aiohttp.ClientResponse, stream: ChatStream, watch: Watch) -> None:
        kind = response.headers.get("Content-Type", "")
        if response.status != 200:
            body = b""
            while len(body) < _LONGEST_ERROR and (data := await response.content.readany()):
                body += data
            raise self._failures.rejected(response.status, body.decode(errors="replace"), response.headers)
        if kind.startswith("text/html"):
            said = f"{self._failures.provider} answered with a web page"
            raise ProviderError(f"{said}. Check base_url: it usually ends in /v1.", lasting=True)
        content = response.content
        while not stream.done and (data := await content.readany()):
            if stream.feed(data):
                watch.heard()
        stream.end()
        if not content.at_eof():  # only a connection that was read to its end can be used again
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_SECONDS_AFTER_DONE):
                    while await content.readany():
                        pass


class _Client:
    """A session's connections. aiohttp needs asyncio, so under trio it runs on a thread."""

    def __init__(self) -> None:
        self.thread = None if is_on_asyncio() else LoopThread()
        self._session: aiohttp.ClientSession | None = None

    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),  # `max_concurrency` limits
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            )
        return self._session

    async def aclose(self) -> None:
        async def close(send: object = None) -> None:
            if self._session is not None:
                await self._session.close()

        with anyio.CancelScope(shield=True):
            if self.thread is None:
                await close()
            else:
                async with aclosing(self.thread):
                    await self.thread.run(close, lambda piece: None)


def _address(base_url: object) -> SplitResult:
    with suppress(ValueError):
        address = urlsplit(base_url.strip() if isinstance(base_url, str) else "")
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    # The value is not shown: it may hold a password.
    raise UsageError("base_url must be an http or https address, such as 'http://localhost:8000/v1'.")


def _mapping(fields: dict[str, Any], option: str) -> Mapping[str, Any]:
    value = fields.pop(option, {})
    if not isinstance(value, Mapping):
        raise UsageError(f"{option} must be a dict, not {type(value).__name__}.")
    return value


def _headers(api_key: object, extra: Mapping[str, Any], address: SplitResult) -> dict[str, str]:
    if api_key is not None and not isinstance(api_key, str):
        raise UsageError(f"api_key must be text, not {type(api_key).__name__}.")
    headers = {"content-type": "application/json"}
    if api_key and api_key.strip():
        headers["authorization"] = f"Bearer {api_key.strip()}"
    headers |= {str(name).lower(): str(value) for name, value in extra.items()}
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise UsageError("api_key and extra_headers must each be one line of ASCII. Copy the key again.")
    if address.username is not None and "authorization" in headers:
        raise UsageError("base_url has a user name, and there is an API key too. Give only one of them.")
    return headers
