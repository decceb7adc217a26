"""Where a cluster is, and how to connect to it."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from subflows.core.errors import SubflowsError, UsageError, how_to_install, unknown
from subflows.core.secrets.values import Secrets

if TYPE_CHECKING:
    from temporalio.client import Client

CONNECT_SECONDS = 10

_FORM = "cluster must look like temporal://host:7233/queue"
_OPTIONS = ("namespace", "heartbeat_timeout")


@dataclass(frozen=True, slots=True)
class Address:
    server: str
    queue: str
    namespace: str | None
    heartbeat_timeout: float

    def __str__(self) -> str:
        return f"temporal://{self.server}/{self.queue}"

    async def connect(self) -> Client:
        """Needs asyncio. TLS, the API key and the rest come from Temporal's own variables and profiles."""
        import asyncio

        from temporalio.client import Client
        from temporalio.envconfig import ClientConfig

        try:
            config: dict[str, Any] = dict(ClientConfig.load_client_connect_config())
        except Exception:  # its message may quote a line that holds a key
            raise UsageError("Temporal's settings can't be read. Check temporal.toml and TEMPORAL_*.") from None
        config["target_host"] = self.server
        config["namespace"] = self.namespace or config.get("namespace") or "default"
        try:
            return await asyncio.wait_for(Client.connect(**config), CONNECT_SECONDS)
        except Exception as error:
            raise self.unreachable(error, config.get("api_key")) from None

    def unreachable(self, error: Exception, key: str | None = None) -> SubflowsError:
        said = Secrets(also=[key or ""]).hide(str(error))
        said = said.partition(": Status {")[0]
        said = "connection refused" if "ConnectionRefused" in said else " ".join(said.split())[:300] or "timed out"
        return SubflowsError(
            f"the cluster {self} can't be used ({said}). Check that Temporal runs there, and its namespace, "
            "TEMPORAL_API_KEY and TEMPORAL_TLS."
        )


def address_of(url: object) -> Address:
    """No message quotes the URL, in case somebody put a key in it."""
    if not isinstance(url, str):
        raise UsageError(f"{_FORM}; got {type(url).__name__}.")
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError:
        raise UsageError(f"{_FORM}.") from None
    if parts.scheme != "temporal" or not parts.hostname:
        raise UsageError(f"{_FORM}.")
    if "@" in parts.netloc:
        raise UsageError(f"{_FORM}, with no user or key. Put a key in TEMPORAL_API_KEY.")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    for name in options.keys() - _OPTIONS:
        raise unknown("option of a cluster's URL", name, _OPTIONS)
    try:
        heartbeat_timeout = float(options.get("heartbeat_timeout", 30))
    except ValueError:
        heartbeat_timeout = 0
    if not 1 <= heartbeat_timeout <= 86_400:
        raise UsageError("heartbeat_timeout must be a number of seconds, from 1 to 86400.")
    if importlib.util.find_spec("temporalio") is None:
        raise UsageError(f"a cluster needs temporalio. {how_to_install('temporal')}")
    server = parts.netloc if port else f"{parts.netloc.removesuffix(':')}:7233"
    return Address(server, unquote(parts.path.strip("/")) or "subflows", options.get("namespace"), heartbeat_timeout)


def check_store(store: object) -> None:
    if not isinstance(store, str) or not store.strip().lower().startswith(("postgresql://", "postgres://")):
        raise UsageError("a cluster needs a store that every worker can reach. Give a postgresql:// URL as the store.")


def queue_of(client: Client, address: Address) -> str:
    """The queue's name in the store, which several namespaces may share."""
    return f"{client.namespace}/{address.queue}"
