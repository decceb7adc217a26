"""A host that starts runs in the background, polls them, and cancels what is left when its time is up.

python examples/background.py
"""

import anyio

import subflows

TICKETS = ["The export drops the last row.", "Login hangs on Safari.", "Invoices show the wrong currency."]


async def answer(ctx: subflows.Context, ticket: str) -> str:
    reply = await ctx.agent("reply", f"Write a one-sentence reply to this support ticket: {ticket}")
    return reply.unwrap()


async def serve(model: str | subflows.Model | None = None, patience: float = 60) -> None:
    async with subflows.Session(model, notify=lambda notification: print(notification.text)) as session:
        ids = [await session.start(answer, ticket) for ticket in TICKETS]
        with anyio.move_on_after(patience):
            while running := [id for id in ids if session.workflows[id].status == "running"]:
                print("still running:", *running)
                await anyio.sleep(2)  # a real host does its other work here
        await session.cancel_all()
        for id in ids:
            print(id, session.workflows[id].status)


if __name__ == "__main__":
    anyio.run(serve)
