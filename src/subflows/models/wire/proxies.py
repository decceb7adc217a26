"""The environment's proxy, for requests that are sent with aiohttp.

Its `trust_env` would find the proxy too, but in a worker thread for every request, and would send the keys in `.netrc`.
"""

from __future__ import annotations

import urllib.request


def proxy_for(host: str, *schemes: str) -> str | None:
    """The proxy of the first of these schemes that has one, unless `NO_PROXY` names the host."""
    proxies = urllib.request.getproxies()
    proxy = next(filter(None, map(proxies.get, schemes)), None)
    if proxy is None or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
