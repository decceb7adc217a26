import contextlib
import http.server
import json
import threading

import pytest

from subflows import Graph, GraphError, JobError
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
