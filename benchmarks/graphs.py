"""Independent nodes run side by side, and a node costs the same in a small graph as in a large one."""

import asyncio
import functools
import itertools

from measure import Instant, fastest, heading, row

import subflows

SIZES = (100, 1_000, 10_000)


class Slow:
    async def complete(self, request: subflows.Request) -> subflows.Reply:
        await asyncio.sleep(0.1)
        return subflows.Reply("done")


def agent(id: str, reads: str) -> dict:
    return {"id": id, "type": "agent", "config": {"prompt": f"{id}: {{{{ {reads} }}}}"}}


def chain(size: int) -> dict:
    ids = ["input", *(f"n{i}" for i in range(size))]
    edges = [{"from": a, "to": b, "condition": f"{a} != ''"} for a, b in itertools.pairwise(ids[1:])]
    return {"nodes": [agent(b, a) for a, b in itertools.pairwise(ids)], "edges": edges}


def fan(size: int) -> dict:
    ids = [f"n{i}" for i in range(size - 2)]
    nodes = [agent("first", "input"), *(agent(id, "first") for id in ids), {"id": "all", "type": "join"}]
    edges = [edge for id in ids for edge in ({"from": "first", "to": id}, {"from": id, "to": "all"})]
    return {"nodes": nodes, "edges": edges}


def run(graph: subflows.Graph, model: object) -> None:
    subflows.run_sync(graph, "x", model=model)


def main() -> None:
    heading()
    wide, long = (subflows.Graph({"nodes": [agent(f"n{i}", "input") for i in range(n)]}) for n in (16, 1))
    best = fastest({"wide": lambda: run(wide, Slow()), "one": lambda: run(long, Slow())}, 3)
    row("16 independent nodes of 100 ms", best["wide"] * 1e3, best["one"] * 1e3, "ms", "one node")
    for shape in (chain, fan):
        definitions = {size: shape(size) for size in SIZES}
        graphs = {size: subflows.Graph(definition) for size, definition in definitions.items()}
        for what, cases in (
            ("validate", {size: functools.partial(subflows.Graph, definitions[size]) for size in SIZES}),
            ("run", {size: functools.partial(run, graphs[size], Instant()) for size in SIZES}),
        ):
            each = {size: seconds / size * 1e6 for size, seconds in fastest(cases, 2).items()}
            for size in SIZES[1:]:
                row(f"{what} a {shape.__name__} of {size:,}, per node", each[size], each[100], "µs", "of 100")


if __name__ == "__main__":
    main()
