"""Whatever has changed between two runs, `reuse` and `resume` give what a fresh run gives, and pay only for that."""

import json
import os
import random
import shutil
import zlib
from dataclasses import dataclass, field

import anyio
import pytest

import subflows
from subflows.testing import FakeModel, call
from tests.tools.checkouts import commit, contents, scratch, write  # noqa: F401

pytestmark = pytest.mark.anyio

SEEDS = int(os.environ.get("SUBFLOWS_TEST_SEEDS", 3))
FILES, KEYS = ("a.txt", "b.txt", "c.txt"), ("bolts", "nuts")
TOOLS = ["read_file", "edit_file", "write_file", "search_files", "stock", "tests"]


@dataclass
class World:
    """The workflow's code is `plan`. Each job's prompt has the results of all before it, or only its own task."""

    dice: random.Random
    edits_in_place: bool
    """Its jobs edit outside worktrees too. Then the file tools say once=False, so that each night edits again."""
    plan: list = field(default_factory=list)
    stock: dict = field(default_factory=lambda: dict.fromkeys(KEYS, 1))
    fault: tuple | None = None
    """Which request fails or crashes."""
    paid: list = field(default_factory=list)
    crash: anyio.Event | None = None

    def job(self, in_worktree):
        kind = self.dice.choice(["agent", "agent", "agent", "step", "tool", *["worktree"] * (0 if in_worktree else 3)])
        job = {"kind": kind, "name": f"{kind}-{self.dice.randrange(10**6)}", "chained": self.dice.random() < 0.3}
        if kind == "worktree":
            return job | {"plan": [self.job(in_worktree=True) for _ in range(self.dice.randint(1, 3))]}
        moves = ["read", "stock", "search", "tests", *["edit", "edit", "write"] * (in_worktree or self.edits_in_place)]
        count = self.dice.randint(0, 3) if kind == "agent" else 1
        return job | {"moves": [[self.dice.choice(moves), self.dice.randrange(6)] for _ in range(count)]}

    def change_code(self):
        inner = [job["plan"] for job in self.plan if job["kind"] == "worktree"]
        plan = self.dice.choice([self.plan, *inner, *inner])
        place, new = self.dice.randrange(len(plan)), self.job(in_worktree=plan is not self.plan)
        what = self.dice.choice(["insert", "remove", "reword"])
        if what == "remove" and len(plan) > 1:
            del plan[place]
        elif what == "reword" and plan[place]["kind"] == new["kind"] != "worktree":
            plan[place] = new | {"name": plan[place]["name"]}
        else:
            plan.insert(place, new)

    async def reply(self, request):
        seen = [message["content"] for message in request.messages if message["role"] != "assistant"]
        if self.fault is not None and self.fault[1] == len(self.paid):
            if self.fault[0] == "failure":
                raise subflows.ProviderError("the key has expired", status=401)
            self.crash.set()
            await anyio.sleep_forever()
        self.paid.append(json.dumps([request.path, seen]))
        moves, digest = json.loads(seen[0])[0], zlib.crc32(str(seen).encode())
        if len(seen) > len(moves):
            return f"answer {digest}"
        name, arguments = call_for(*moves[len(seen) - 1], digest)
        return call(name, **arguments)

    async def main(self, ctx, plan):
        results = []
        for job in plan:
            name, earlier = job["name"], results if job["chained"] else []
            if job["kind"] == "worktree":
                result = await ctx.workflow(name, self.main, job["plan"], worktree=True)
                results.append([result.unwrap(), result.diff])
                continue
            if job["kind"] == "agent":
                handle = ctx.agent(name, json.dumps([job["moves"], earlier]), tools=TOOLS)
            elif job["kind"] == "step":
                handle = ctx.step(name, self.stock.get, KEYS[job["moves"][0][1] % 2], once=False)
            else:
                handle = ctx.tool(name, *call_for(*job["moves"][0], 0))
            results.append((await handle).unwrap())
        return results

    async def top(self, ctx):
        results = await self.main(ctx, self.plan)
        if self.fault == ("bug", None):
            raise ValueError("the code is wrong")
        diffs = [each[1] for each, job in zip(results, self.plan, strict=True) if job["kind"] == "worktree"]
        return results, [(await ctx.apply(f"apply-{number}", diff)).ok for number, diff in enumerate(diffs)]

    def session(self, repo, **options):
        def stock(part: str) -> int:
            return self.stock[part]

        tests = subflows.command("tests", ["cksum", "a.txt", "b.txt"], confine=False)
        files = subflows.file_tools(repo, writable=True)
        files = [subflows.tool(each, once=False) for each in files] if self.edits_in_place else files
        tools = [*files, subflows.tool(stock, once=False), tests]
        return subflows.Session(FakeModel(self.reply), tools=tools, workspace=repo, **options)


def call_for(move, number, digest):
    file = FILES[number % 3]
    return {
        "read": ("read_file", {"path": file}),
        "stock": ("stock", {"part": KEYS[number % 2]}),
        "search": ("search_files", {"pattern": "edit", "path": file}) if number == 0 else ("read_file", {"path": file}),
        "tests": ("tests", {}),
        "edit": ("edit_file", {"path": file, "old": "end", "new": f"edit {digest}\nend"}),
        "write": ("write_file", {"path": f"new-{number}.txt", "content": str(digest)}),
    }[move]


def tree_of(repo):
    return {name: data for name, data in contents(repo).items() if not name.startswith(".git")}


async def afresh(world, repo):
    """The result and the tree of a run with no store, on a copy, and the requests that it makes."""
    copy = shutil.copytree(repo, repo.with_name(f"fresh-{world.dice.random()}"))
    fault, paid, world.fault, world.paid = world.fault, world.paid, None, []
    async with world.session(copy) as session:
        result = await session.run(world.top)
    requests, world.fault, world.paid = world.paid, fault, paid
    return (result, tree_of(copy)), requests


async def attempt(world, repo, id=None):
    """Gives the run's id, and its result if it has completed. A crash is a session that closes under it."""
    world.crash = anyio.Event()
    limits = subflows.Limits(cancel_grace=0.001)
    async with world.session(repo, store=repo.with_name("runs.db"), on_close="suspend", limits=limits) as session:
        id = await (session.start(world.top, reuse="latest") if id is None else session.resume(id, world.top))
        async with anyio.create_task_group() as group:

            async def until_it_ends():
                await session.wait(id)
                world.crash.set()

            group.start_soon(until_it_ends)
            await world.crash.wait()
            group.cancel_scope.cancel()
        record = session.workflows[id]
        assert record.status == "completed" or world.fault is not None, record.error
        return id, record.result if record.status == "completed" else None


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_reuse_and_resume_give_what_a_fresh_run_gives_and_pay_for_no_request_twice(tmp_path, anyio_backend, seed):
    world = World(dice := random.Random(f"{seed} {anyio_backend[0]}"), edits_in_place=seed % 3 == 2)
    world.plan = [world.job(in_worktree=False) for _ in range(3)]
    repo = commit(tmp_path / "repo", dict.fromkeys(FILES, "start\nend\n"))
    last_night = set()
    for _ in range(4):
        first = len(world.paid)
        world.fault = dice.choice(
            [None, ("bug", None), *((kind, first + dice.randrange(4)) for kind in ("failure", "crash"))]
        )
        wanted, requests = await afresh(world, repo)
        id, result = await attempt(world, repo)
        world.fault, is_same_code = None, True
        if result is None and dice.random() < 0.8:
            if not (is_same_code := world.edits_in_place or dice.random() < 0.3):
                world.change_code()
                wanted, requests = await afresh(world, repo)
            _, result = await attempt(world, repo, id)
        tonight = world.paid[first:]
        if result is not None:
            assert (result, tree_of(repo)) == wanted
            assert len(tonight) == len(set(tonight))
            assert not is_same_code or set(tonight) <= set(requests) - last_night
        last_night = set(requests if result is not None else ())
        if dice.random() < 0.7:  # the user takes the patches back
            for name in tree_of(repo):
                (repo / name).unlink()
            write(repo, dict.fromkeys(FILES, "start\nend\n"))
        for change in dice.sample(["file", "data", "code", None], 2):
            if change == "file":
                write(repo, {dice.choice(FILES): f"{dice.random()}\nend\n"})
            elif change == "data":
                world.stock[dice.choice(KEYS)] += 1
            elif change == "code":
                world.change_code()
