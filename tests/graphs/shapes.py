"""Short ways to write graphs, and the model that the cases assume."""

import subflows
from subflows.testing import FakeModel
from tests.stage import echo


def answer(request):
    if request.name.startswith("json"):
        return {"n": len(request.prompt), "words": request.prompt.split()}
    return echo(request)


def node(id, type="agent", options=None, /, **config):
    default = {"prompt": id} if type == "agent" else {}
    return {"id": id, "type": type, "config": default | config, **(options or {})}


def edge(source, target, condition=None, **options):
    return {"from": source, "to": target, **({"condition": condition} if condition else {}), **options}


def chain(*nodes, edges=(), **settings):
    ids = [each["id"] for each in nodes]
    return {"nodes": list(nodes), "edges": [*map(edge, ids, ids[1:]), *edges], **settings}


async def play(graph, input=None, reply=answer, **options):
    """The result, and the prompts that the model saw."""
    model = FakeModel(reply)
    graph = subflows.Graph(graph) if isinstance(graph, dict) else graph
    return await subflows.run(graph, input, model=model, **options), [request.prompt for request in model.requests]


async def node_events(session, id):
    return [(event.type, event.data) async for event in session.events(id) if event.type.startswith(("node", "graph"))]
