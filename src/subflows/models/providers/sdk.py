"""What `Anthropic` and `OpenAI` share: their options, a session's SDK clients, and one streamed call."""

from __future__ import annotations

import importlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Generic
from urllib.parse import urlsplit

import anyio

from subflows.core.errors import ProviderError, SetupError, UsageError
from subflows.core.fingerprints import digest
from subflows.core.scheduling.tasks import current_tasks
from subflows.core.usage import Usage
from subflows.models.configs import ModelConfig
from subflows.models.pricing.prices import Prices
from subflows.models.profiles.sdk_quirks import Q
from subflows.models.protocol import ModelInfo, Reply, Request, Resources
from subflows.models.providers.remote import CAPS, RemoteModel, no_batches
from subflows.models.wire.batch_apis import BatchApi, Json, Link
from subflows.models.wire.endings import check_prompt_was_read
from subflows.models.wire.failures import Failures
from subflows.models.wire.requests import Exchange
from subflows.models.wire.sdk_stream import BrokenReply, ErrorEvent, SdkStream
from subflows.models.wire.streams import ReplyTooLarge

_INSTEAD = {"timeout": "stall_timeout", "input_cost_per_token": "price", "output_cost_per_token": "price"}
_MODEL_INFO = {
    "max_input_tokens": "context_tokens",
    "max_output_tokens": "max_output_tokens",
    "supports_vision": "images",
    "supports_pdf_input": "pdfs",
    "supports_response_schema": "takes_schema",
    "supports_function_calling": "takes_tools",
}
_CLOUDS = {
    "Bedrock": ("bedrock", "aws"),
    "Vertex": ("vertex_ai", "google"),
    "Azure": ("azure", "azure"),
    "Foundry": ("azure_ai", "azure"),
}
"""By a word in the name of a client's class: the prefix of its models' names, and its id in the price table."""
_OWN_SHAPING = ("output_config", "reasoning", "stop_sequences", "text")
_OLLAMA_PORT = 11434
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 4  # uvicorn and llama.cpp hang up after 5, and a request sent just then would be lost


class SdkModel(RemoteModel, ABC, Generic[Q]):
    """A model on its maker's SDK. The SDK signs and sends each request, and the reply is read here as plain JSON.

    The SDK's typed methods are not used: they build an object for every event, which takes most of a call's CPU.
    """

    provider: ClassVar[str]
    """The SDK's package."""
    address_variables: ClassVar[tuple[str, ...]]
    _path: ClassVar[str]
    _batch_api: ClassVar[type[BatchApi]]
    _set_per_request: ClassVar[tuple[str, ...]]
    _request_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        client: Any = None,
        batch: bool = False,
        **options: Any,
    ) -> None:
        base_url = options.pop("api_base", None) or base_url
        super().__init__(name, **options)
        self._check(api_key, base_url, client)
        self._host, priced_as = _cloud_of(client) or (self.provider, self.provider)
        self._model = name.strip().removeprefix(f"{self.provider}/").removeprefix(f"{self._host}/")
        self.name = f"{self._host}/{self._model}"  # as litellm names it, so that stored jobs and turns are found
        if not isinstance(batch, bool):
            raise UsageError(f"batch must be True or False, not {type(batch).__name__}.")
        if batch and self._host != self.provider:
            raise no_batches(self.name)
        self.batch = batch
        self._api_key = api_key.strip() if api_key else None
        self._base_url = base_url
        self._client = client

        fields = {option: value for option, value in self._options.items() if value is not None}
        info = _pop_mapping(fields, "model_info")
        known = {quirk: info[key] for key, quirk in _MODEL_INFO.items() if key in info}
        self._quirks = replace(self._quirks_of(self._model), **known)
        self._headers = {str(key): str(value) for key, value in _pop_mapping(fields, "extra_headers").items()}
        if not all(text.isascii() and text.isprintable() for text in (self._api_key or "", *self._headers.values())):
            raise UsageError("api_key and extra_headers must each be one line of ASCII. Copy the key again.")
        if client is not None and self._headers:  # the SDK would log the headers of a single request
            self._client = client.with_options(default_headers=self._headers)
        self._drops_params = bool(fields.pop("drop_params", False))
        fields |= _pop_mapping(fields, "extra_body")
        caps = [fields.pop(option, None) for option in (*CAPS, "max_output_tokens")]
        self._own_cap: int | None = min(filter(None, caps), default=None)
        try:
            self._fields: dict[str, Any] = json.loads(json.dumps(fields))
        except (TypeError, ValueError) as error:
            raise UsageError(f"a model's options are sent as JSON, and one can't be: {error}.") from None
        tier = self._fields.get("service_tier")
        address = str(client.base_url) if client else base_url or self.address_in_environment()
        self._prices = Prices(
            self._model,
            provider=priced_as,
            given=self.given_price,
            service_tier=tier,
            options=self._fields,
            address=address,
        )

    def _check(self, api_key: object, base_url: object, client: object) -> None:
        kind = type(self).__name__
        for option in self._options:
            if option in _INSTEAD:
                raise UsageError(f"{kind} has no option {option!r}. Use {_INSTEAD[option]}.")
            if option in self._set_per_request:
                raise UsageError(f"{kind} sets {option!r} itself for each request. Leave it out.")
        if not isinstance(api_key, str | None):
            raise UsageError(f"api_key must be text, not {type(api_key).__name__}.")
        if base_url is not None and not _is_address(base_url):  # the value is not shown: it may hold a password
            raise UsageError("base_url must be an http or https address, such as 'http://localhost:8000'.")
        if client is None:
            return
        if api_key is not None or base_url is not None:
            raise UsageError("a client has its own key and address. Leave out api_key and base_url, or the client.")
        bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(client).__mro__}
        if (self.provider, "AsyncAPIClient") not in bases:
            raise UsageError(
                f"client must be an async client of the {self.provider} package, such as "
                f"{self.provider}.Async{kind}(), not {type(client).__name__}."
            )

    @classmethod
    def address_in_environment(cls) -> str | None:
        addresses = (os.environ.get(variable, "").strip() for variable in cls.address_variables)
        return next(filter(None, addresses), None)

    @property
    def identity(self) -> object:
        shaping = {option: self._fields[option] for option in _OWN_SHAPING if option in self._fields}
        return [super().identity, shaping] if shaping else super().identity

    @property
    def own_server(self) -> bool:
        return self._base_url is not None or self._client is not None

    @property
    def quota_id(self) -> str:
        client = None if self._client is None else id(self._client)
        return digest(repr((self.name, self._api_key, self._base_url, client, sorted(self._headers.items()))))

    async def info(self, resources: Resources) -> ModelInfo:
        quirks = self._quirks
        return ModelInfo(
            await self._prices.highest(),
            self._cap(),
            quirks.context_tokens,
            quirks.images,
            quirks.pdfs,
            await self._prices.usual(),
            billing=await self._prices.billing(),
        )

    async def complete(self, request: Request) -> Reply:
        exchange = self._exchange(request)
        body, finish = self._prepare(request, exchange)
        client = await self._client_in(request.resources)
        whole = await self._send(client, {**body, "stream": True}, self._stream(request))
        reply = await self._read(whole, finish, client)
        if client.base_url.scheme == "http":  # a server of one's own, such as Ollama, which has these APIs too
            check_prompt_was_read(request, reply.usage, self._model, is_ollama=client.base_url.port == _OLLAMA_PORT)
        return reply

    async def _read(self, whole: Json, finish: Callable[[Reply], Reply], client: Any, *, batch: bool = False) -> Reply:
        try:
            return finish(await self._reply(whole, batch))
        except BrokenReply as error:
            failure = self._failures(client).broken(str(error), began=True)
        except ErrorEvent as error:
            failure = self._failures(client).inside(error.event, began=True)
        except (AttributeError, LookupError, TypeError, ValueError):
            failure = self._failures(client).broken("its reply is not in the format of this API", began=True)
        failure.usage = await self._usage_of_failure(whole, batch)
        raise failure

    def config(self) -> ModelConfig:
        config = super().config()
        return replace(config, options={**config.options, "batch": True}) if self.batch else config

    # Batches

    def batch_api(self, resources: Resources) -> BatchApi:
        resources.get(_Clients)  # now, so that they are closed only after whatever waits for a batch
        link = Link(self._send_for_batch, partial(self._failures, self._client), self._write_for_batch)
        return self._batch_api(link, resources)

    def _write_for_batch(self, request: Request) -> tuple[Json, Callable[[Json], Awaitable[Reply]]]:
        body, finish = self._prepare(request, self._exchange(request))
        return body, partial(self._read, finish=finish, client=self._client, batch=True)

    async def _send_for_batch(self, resources: Resources, method: str, path: str, **given: Any) -> Any:
        client = await self._client_in(resources)
        sdk = importlib.import_module(self.provider)
        import httpx2

        # The SDK must not retry, since a batch whose response was lost would be created twice.
        options = {**self._request_options, "max_retries": 0}
        options["timeout"] = httpx2.Timeout(self.stall_timeout, connect=_CONNECT_SECONDS)
        options |= {name: given.pop(name) for name in ("headers", "params") if name in given}
        try:
            return await getattr(client, method)(path, cast_to=httpx2.Response, options=options, **given)
        except Exception as error:
            failure = _explain(error, sdk, self._failures(client))
        raise failure

    # What each API does in its own way

    @abstractmethod
    def _quirks_of(self, model: str) -> Q: ...

    @abstractmethod
    def _new_client(self, sdk: ModuleType, address: str | None, **options: Any) -> Any:
        """Raises `SetupError` if there is no key."""

    @abstractmethod
    def _exchange(self, request: Request) -> Exchange: ...

    @abstractmethod
    def _prepare(self, request: Request, exchange: Exchange) -> tuple[dict[str, Any], Callable[[Reply], Reply]]:
        """The request's body, and a function that makes its reply ready for the conversation."""

    @abstractmethod
    def _stream(self, request: Request) -> SdkStream: ...

    @abstractmethod
    async def _reply(self, whole: Mapping[str, Any], batch: bool = False) -> Reply:
        """From the API's whole final object, streamed or not. Raises `BrokenReply` or `ErrorEvent` if it failed."""

    @abstractmethod
    async def _usage(self, whole: Mapping[str, Any], batch: bool = False) -> Usage | None: ...

    async def _usage_of_failure(self, whole: Mapping[str, Any], batch: bool = False) -> Usage | None:
        try:
            return await self._usage(whole, batch)
        except (AttributeError, TypeError, ValueError):
            return None

    # For writing a body

    def _cap(self, request_cap: int | None = None) -> int | None:
        return min(filter(None, (self._own_cap, request_cap, self._quirks.max_output_tokens)), default=None)

    def _leave_out(self, fields: dict[str, Any], options: tuple[str, ...], when: str = "") -> None:
        """Refuse options that the model does not take, unless `drop_params` allows it to go without them."""
        for option in options:
            if fields.pop(option, None) is not None and not self._drops_params:
                raise ProviderError(
                    f"{self.name} does not take {option}{when}. Leave it out, choose another model, or make this one "
                    f"with {type(self).__name__}(..., drop_params=True) to send requests without it.",
                    retry=False,
                    billed=False,
                )

    def _missing_key(self) -> SetupError:
        variable, kind = f"{self.provider.upper()}_API_KEY", type(self).__name__
        return SetupError(f"{self.name} needs an API key: set {variable}, or pass api_key= to {kind}.")

    # Sending

    async def _client_in(self, resources: Resources) -> Any:
        if self._client is not None:
            return self._client
        account = (type(self), self._api_key, self._base_url, *self._headers.items())
        return await resources.get(_Clients).get(account, self._make_client)

    def _make_client(self) -> Any:
        """Runs in a thread: the import takes a second or more, and loading certificates blocks too."""
        sdk = importlib.import_module(self.provider)
        import httpx2

        http = sdk.DefaultAsyncHttpxClient(
            # `max_concurrency` limits the connections.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS),
            follow_redirects=False,  # a key in a header of the provider's own would go along
        )
        address = self._base_url or self.address_in_environment()
        options = {"http_client": http, "max_retries": 0, "default_headers": self._headers}
        try:
            return self._new_client(sdk, address and address.strip().rstrip("/"), **options)
        except ProviderError:
            raise
        except Exception as error:
            failure = self._failures(None).unsent(str(error))
        raise failure

    async def _send(self, client: Any, body: dict[str, Any], stream: SdkStream) -> Mapping[str, Any]:
        sdk = importlib.import_module(self.provider)
        try:
            with stream.watch(self.stall_timeout):
                try:
                    events = await self._post(sdk, client, body)
                except Exception as error:
                    raise _Unanswered from error
                await stream.read(events)
            return stream.whole()
        except _Unanswered as error:
            failure = _explain(error.__cause__, sdk, self._failures(client))
        except ErrorEvent as error:
            failure = self._failures(client).inside(error.event, began=stream.has_begun)
        except BrokenReply as error:
            failure = self._failures(client).broken(str(error), began=stream.has_begun)
        except ReplyTooLarge:
            failure = self._failures(client).too_large()
        except TimeoutError:
            failure = self._failures(client).stalled()
        failure.usage = await self._usage_of_failure(stream.so_far()) if failure.billed else None
        raise failure  # out here it has no `__context__`, whose text may quote a key

    async def _post(self, sdk: ModuleType, client: Any, body: dict[str, Any]) -> Any:
        """The SDK's stream of plain events, once the response has begun."""
        import httpx2

        timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)  # `stall_timeout` decides the rest
        options = {**self._request_options, "max_retries": 0, "timeout": timeout}
        post = partial(client.post, options=options, cast_to=object, stream=True, stream_cls=sdk.AsyncStream[object])
        try:
            return await post(self._path, body=body)
        except UnicodeEncodeError:  # half a surrogate pair, as in an undecodable file name; nothing was sent
            return await post(
                self._path, body=json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
            )

    def _failures(self, client: Any) -> Failures:
        held = {} if client is None else vars(client)
        secrets = {**self._options, "api_key": self._api_key, "base_url": self._base_url, "client": held}
        return Failures(self._host, self._model, secrets)


class _Unanswered(Exception):
    """The SDK raised this error's cause before any reply began."""


def _explain(error: BaseException | None, sdk: ModuleType, failures: Failures) -> ProviderError:
    import httpx2

    if isinstance(error, sdk.APIStatusError):
        response = error.response
        try:
            body = response.text
        except httpx2.ResponseNotRead:
            body = str(error)
        return failures.rejected(response.status_code, body, response.headers)
    cause = error.__cause__ if isinstance(error, sdk.APIConnectionError) else error
    why = str(cause or error) or type(cause).__name__
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return failures.unreachable(why)
    if isinstance(cause, httpx2.NetworkError | httpx2.RemoteProtocolError | httpx2.TimeoutException):
        return failures.broken(why)
    return failures.unsent(why)


class _Clients:
    """A session's SDK clients, one for each key, address and set of headers. A user's own client is not among them."""

    def __init__(self) -> None:
        self._clients: dict[object, Any] = {}
        self._making = anyio.Lock()

    async def get(self, account: object, make: Callable[[], Any]) -> Any:
        if account not in self._clients:
            async with self._making:
                if account not in self._clients:
                    # A limiter of its own, since tools may hold all of the default one. A client that is abandoned
                    # here has opened nothing.
                    limiter = anyio.CapacityLimiter(1)
                    client = await current_tasks().in_thread(make, abandon_on_cancel=True, limiter=limiter)
                    self._clients[account] = client
        return self._clients[account]

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            while self._clients:
                await self._clients.popitem()[1].close()


def _cloud_of(client: object) -> tuple[str, str] | None:
    classes = " ".join(base.__name__ for base in type(client).__mro__)
    return next((cloud for word, cloud in _CLOUDS.items() if word in classes), None)


def _is_address(base_url: object) -> bool:
    try:
        address = urlsplit(base_url.strip() if isinstance(base_url, str) else "")
        return address.scheme in ("http", "https") and bool(address.hostname) and address.port != 0
    except ValueError:
        return False


def _pop_mapping(fields: dict[str, Any], option: str) -> Mapping[str, Any]:
    value = fields.pop(option, {})
    if not isinstance(value, Mapping):
        raise UsageError(f"{option} must be a dict, not {type(value).__name__}.")
    return value
