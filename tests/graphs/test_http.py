import contextlib
import gzip
import http.client
import http.server
import json
import socketserver
import threading

import anyio
import pytest

from subflows import Graph, GraphError, JobError, UsageError
from subflows.graphs.http import Hosts
from subflows.graphs.http_client import MAX_BODY, MAX_REDIRECTS
from tests.graphs.shapes import chain, node, play

pytestmark = pytest.mark.anyio


@contextlib.contextmanager
def serving():
    """A loopback server's host, and the requests that it got. `/to/HOST` redirects."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            seen.append((self.path, self.headers["X-Key"], sent))
            self.send_response(307 if self.path.startswith("/to/") else 201)
            self.send_header("Location", f"http://{self.path[4:]}/moved")
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"ok": true}')

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def posting(url, *hosts):
    post = node("post", "http", url=url, method="post", headers={"X-Key": "k"}, json={"q": ["{{ input }}", 1]})
    return Graph(chain(post), allow_hosts=hosts)


async def test_only_allowed_hosts_are_reached_also_by_redirect():
    with serving() as (near, near_seen), serving() as (far, far_seen):
        state, _ = await play(posting(f"http://{near}/find?q={{{{ input }}}}", near), "a&b=c")
        assert (state["post"]["status"], state["post"]["body"]) == (201, {"ok": True})
        assert near_seen == [("/find?q=a%26b%3Dc", "k", {"q": ["a&b=c", 1]})]

        with pytest.raises(GraphError, match=r"config\.url: .* not in allow_hosts"):
            posting(f"http://{far}/", near)
        for url in (f"http://{far}/", f"http://{near}@{far}/", f"http://{near}/to/{far}"):
            with pytest.raises(JobError, match="not in allow_hosts"):
                await play(posting("{{ input }}", near), url)
        assert far_seen == []

        await play(posting(f"http://{near}/to/{far}", "127.0.0.1"))
        assert [request[:2] for request in far_seen] == [("/moved", None)]


def reply(status=200, *headers, body=b""):
    lines = [f"HTTP/1.1 {status} X", *headers, f"Content-Length: {len(body)}", "Connection: close", "", ""]
    return "\r\n".join(lines).encode() + body


@contextlib.contextmanager
def replying(*replies):
    """A loopback server's URL, and each request's line, headers and body. It repeats its last reply."""
    seen = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            line = self.rfile.readline().decode().removesuffix(" HTTP/1.1\r\n")
            headers = http.client.parse_headers(self.rfile)
            seen.append((line, headers, self.rfile.read(int(headers.get("Content-Length", 0)))))
            answer = replies[min(len(seen), len(replies)) - 1]
            with contextlib.suppress(ConnectionError):
                self.wfile.write(answer(self) if callable(answer) else answer)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", seen
        finally:
            server.shutdown()


async def fetch(url, method="GET", headers=None, body=None, timeout=30):
    return await Hosts("127.0.0.1").fetch(method, url, headers or {}, body, timeout)


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("", "/"),
        ("/a%2Fb/%2E%2E/%7e?sig=a%2Fb%3A%2B+c&x[]=1#part", "/a%2Fb/%2E%2E/%7e?sig=a%2Fb%3A%2B+c&x[]=1"),
        ("//a/../é b?q=é b", "//%C3%A9%20b?q=%C3%A9%20b"),
    ],
)
async def test_a_url_is_sent_with_its_escapes_as_written(written, sent):
    with replying(reply()) as (url, seen):
        await fetch(url + written)
    assert seen[0][0] == f"GET {sent}"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://127.0.0.1/", "must start with http"),
        ("http:///a", "must start with http"),
        ("http://127.0.0.1:port/", "not valid"),
        ("http://127.0.0.1/a\r\nb", "not valid"),
        ("http://127.0.0.1:81/", "'127.0.0.1:81' is not in allow_hosts"),
        ("https://127.0.0.1/", "'127.0.0.1' is not in allow_hosts"),
        ("http://127.0.0.1@a.invalid/", "'a.invalid' is not in allow_hosts"),
    ],
)
def test_a_url_is_refused_with_the_reason(url, message):
    with pytest.raises(UsageError, match=message):
        Hosts("127.0.0.1:80").check(url)


@pytest.mark.parametrize("host", ["A.Invalid", "bücher.invalid:8", "[::1]:8", "[0:0:0:0:0:0:0:1]"])
def test_a_host_is_allowed_as_it_is_spelled(host):
    Hosts(host).check(f"http://{host}/")
    with pytest.raises(UsageError, match="not in allow_hosts"):
        Hosts(host).check("http://b.invalid:8/")


async def test_a_response_is_decoded_and_shows_no_cookie():
    headers = ["Content-Type: text/plain; charset=cp1251", "Content-Encoding: gzip", "Set-Cookie: a=b"]
    headers += ["X-Twice: 1", "x-twice: 2", f"X-Long: {'a' * 20_000}"]
    unknown = reply(200, "Content-Type: application/json; charset=none", body='["é"]'.encode())
    with replying(reply(404, *headers, body=gzip.compress("да".encode("cp1251"))), unknown) as (url, _):
        response = await fetch(url)
        assert (await fetch(url)).body == ["é"]
    assert (response.status, response.body, response.headers["x-twice"]) == (404, "да", "1, 2")
    assert "set-cookie" not in response.headers


@pytest.mark.parametrize(
    ("status", "method", "then"),
    [(301, "POST", "GET"), (301, "PUT", "PUT"), (302, "PUT", "GET"), (303, "POST", "GET"), (308, "POST", "POST")],
)
async def test_a_redirect_within_a_host_keeps_credentials_and_cookies(status, method, then):
    with replying(reply(status, "Location: b?c=%2F", "Set-Cookie: id=7"), reply()) as (url, seen):
        await fetch(url.replace("//", "//me:p%40ss@") + "/a/", method, {"X-Key": "k", "Authorization": "x"}, ["é"])
    line, headers, body = seen[1]
    assert (line, body) == (f"{then} /a/b?c=%2F", b"" if then == "GET" else '["é"]'.encode())
    assert [headers[name] for name in ("X-Key", "Cookie", "Authorization")] == ["k", "id=7", "Basic bWU6cEBzcw=="]


async def test_redirects_and_the_size_of_a_response_are_limited():
    with replying(reply(302, "Location: /")) as (url, seen), pytest.raises(UsageError, match="more than 10 times"):
        await fetch(url)
    assert len(seen) == MAX_REDIRECTS + 1
    packed = reply(200, "Content-Encoding: gzip", body=gzip.compress(bytes(MAX_BODY + 1)))
    with replying(packed) as (url, _), pytest.raises(UsageError, match="over 10 MB"):
        await fetch(url)


async def test_a_timeout_or_a_cancellation_closes_the_connection():
    def silence(handler):
        arrived.set()
        return handler.rfile.read()  # the server can't shut down until the client hangs up

    arrived = threading.Event()
    with replying(silence) as (url, _):
        async with anyio.create_task_group() as group:
            group.start_soon(fetch, url)
            assert await anyio.to_thread.run_sync(arrived.wait, 30)
            group.cancel_scope.cancel()
        with pytest.raises(TimeoutError, match=r"no whole response within 0\.05 s"):
            await fetch(url, timeout=0.05)
    assert "subflows-loop" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("answer", [b"", b"nonsense\r\n\r\n", reply(body=b"whole")[:-2]])
async def test_a_broken_response_fails_after_one_request_and_quotes_no_key(answer):
    with replying(answer) as (url, seen), pytest.raises(ConnectionError, match=r"the request to '127.*failed") as error:
        await fetch(f"{url}/?key=hunter2", "DELETE")
    assert (len(seen), "hunter2" in str(error.value)) == (1, False)


async def test_headers_cannot_change_where_a_request_ends():
    with replying(reply()) as (url, seen):
        for headers in ({"X-Key": "a\r\nb: c"}, {"X-Key": "é"}, {"a: b": "c"}):
            with pytest.raises(UsageError, match="one line of ASCII"):
                await fetch(url, headers=headers)
        await fetch(url, "POST", {"Content-Length": "1"}, [1, 2])
    assert [(headers["Content-Type"], body) for _, headers, body in seen] == [("application/json", b"[1,2]")]


async def test_the_environments_proxy_is_used_and_its_netrc_is_not(monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login me password hunter2")
    monkeypatch.setenv("NETRC", str(netrc))
    with replying(reply()) as (url, direct), replying(reply()) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy)
        for exempt in ("", "127.0.0.1"):
            monkeypatch.setenv("no_proxy", exempt)
            await fetch(f"{url}/a")
    requests = [(line, headers["Authorization"]) for line, headers, _ in proxied + direct]
    assert requests == [(f"GET {url}/a", None), ("GET /a", None)]
