"""The example server on a fake model that notes each call: python -m tests.server_app STORE FOLDER PORT"""

import dataclasses
import json
import sys
from pathlib import Path

import anyio

import subflows
from examples.server.app import create_app, serve
from subflows.testing import FakeModel, call, reply

DOLLARS_A_DAY = 1.0
CALL_COST = 0.01
SCRIPT = """
async def main(ctx, input):
    done = []
    for stage in range(input["stages"]):
        ctx.emit("status", f"{input['user']} stage {stage}")
        results = await ctx.wait([ctx.agent(f"{stage}-{i}", input["user"]) for i in range(input["width"])])
        done += [result.output if result.ok else result.error_kind for result in results]
    if input["asks"]:
        done.append((await ctx.agent("publish", input["user"], tools=["publish"])).output)
    return done
"""


@subflows.tool(approval=True)
def publish() -> str:
    """Publish it."""
    return "published"


def main(store, folder, port):
    def note(name, **fields):
        with (Path(folder) / name).open("a") as file:
            file.write(json.dumps(fields) + "\n")

    async def answer(request):
        last = request.messages[-1]
        if last["role"] == "tool":
            return reply(last["content"], cost=0)
        if request.name == "primary":
            return reply(call("start_workflow", script=SCRIPT, input=json.loads(request.prompt)), cost=0)
        if request.name == "publish":
            return reply(call("publish"), cost=0)
        note("calls", user=request.prompt, path=request.path, port=int(port))
        stage = request.path.partition("-")[0]
        while not (Path(folder) / f"open-{stage}").exists():  # noqa: ASYNC110 - the test is another process
            await anyio.sleep(0.02)
        return reply(f"{request.prompt}:{request.path}", output_tokens=10, cost=CALL_COST)

    async def deliver(user, notification):
        note("notifications", user=user, **dataclasses.asdict(notification))

    model = FakeModel(answer)
    model.price = (0, CALL_COST / 10)
    limits = subflows.Limits(max_output_tokens=10, max_concurrency=200, cancel_grace=3, max_script_jobs=200)
    session = subflows.Session(model, tools=[publish], limits=limits, store=store, on_close="suspend")
    serve(create_app(session, deliver, DOLLARS_A_DAY), int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
