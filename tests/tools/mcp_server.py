"""An MCP server over stdio, written without the SDK so that it starts quickly and can misbehave."""

import json
import os
import sys

NAMES = [
    "echo",
    "files.read",
    "files/read",
    "files_read",
    "3d",
    "emit_result",
    "x" * 80,
    "mixed",
    "fail",
    "hang",
    "die",
]
MIXED = [
    {"type": "text", "text": "a chart:"},
    {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside a"}},
    {"type": "resource", "resource": {"uri": "file:///b.bin", "blob": "AAAA"}},
    {"type": "resource_link", "uri": "file:///c.txt", "name": "c"},
]


def answer(method, params):
    if method == "initialize":
        about = {"name": "test", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        start = int(params.get("cursor") or 0)
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in NAMES[start : start + 4]]
        tools[0]["annotations"] = {"readOnlyHint": not start}
        return {"tools": tools, **({"nextCursor": str(start + 4)} if start + 4 < len(NAMES) else {})}
    name = params["name"]
    if name == "die":
        os._exit(1)
    if name == "fail":
        return {"content": [{"type": "text", "text": f"{os.environ['API_KEY']} is wrong"}], "isError": True}
    if name == "mixed":
        return {"content": MIXED}
    seen = {"name": name, "arguments": params.get("arguments"), "env": dict(os.environ), "cancelled": cancelled}
    return {"content": [], "structuredContent": seen}


mode, pid_file = sys.argv[1:]
with open(pid_file, "w") as file:
    file.write(str(os.getpid()))
if mode == "crash":
    sys.exit(f"the key {os.environ['API_KEY']} has expired")
print("a banner that does not belong on stdout", flush=True)
print("and a log line", file=sys.stderr, flush=True)
cancelled = 0
for line in sys.stdin:
    message = json.loads(line)
    method, params = message["method"], message.get("params") or {}
    cancelled += method == "notifications/cancelled"
    if mode == "silent" or "id" not in message or params.get("name") == "hang":
        continue
    if method in ("initialize", "tools/list", "tools/call"):
        reply = {"result": answer(method, params)}
    else:
        reply = {"error": {"code": -32601, "message": "no such method"}}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
