"""A chat backend whose model starts workflows in the background. Run as many copies as you like on one store.

SUBFLOWS_MODEL=anthropic/claude-sonnet-5-5 python examples/server/app.py
"""

import contextlib
import dataclasses
import functools
import json
import os

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import subflows

SYSTEM = "You help the user by starting workflows. Say what you started, and report each notification briefly."


def user_of(request):
    """AUTHENTICATION GOES HERE. This trusts a header, so it is safe only behind a proxy that sets that header."""
    if not (user := request.headers.get("X-User")):
        raise HTTPException(401, "Say who you are, in the header X-User.")
    return user


async def print_notification(user, notification):
    """Add it to the user's chat in your own database, or push it. After a crash the same one may come again."""
    print(json.dumps({"user": user, **dataclasses.asdict(notification)}), flush=True)


def create_app(session, deliver=print_notification, dollars_a_day=2.0):
    def budget_of(user):
        return subflows.Budget(f"user:{user}", cost=dollars_a_day, per="day")

    @functools.lru_cache(1000)  # a child that is dropped from here lives until its runs have ended
    def child(user):
        return session.child(user, notify=functools.partial(deliver, user), budget=budget_of(user))

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with session:
            await session.recover(child)
            yield

    async def chat(request):
        toolkit = subflows.Toolkit(child(user_of(request)), stored=True)
        body = await body_of(request)
        reply = await toolkit.reply(body.get("message"), history=body.get("history", ()), system=SYSTEM)
        if reply.ok:
            return JSONResponse({"reply": reply.output})
        return JSONResponse({"error": reply.error}, 402 if reply.error_kind == "budget" else 502)

    async def end_chat(request):
        await child(user_of(request)).cancel_all(suppress_notification=True, stored=True)
        return Response(status_code=204)

    async def runs(request):
        user = user_of(request)
        listed = [
            {"id": run.id, "status": run.status, "questions": {name: q.text for name, q in run.questions.items()}}
            for run in await child(user).runs(limit=50)
        ]
        return JSONResponse({"runs": listed, "spent_today": (await session.spent(budget_of(user))).cost})

    async def events(request):
        own, id = child(user_of(request)), request.path_params["id"]
        last = request.headers.get("Last-Event-ID", "")
        await own.inspect(id)  # another user's run is unknown, and that must be said before the stream begins
        stream = own.events(id, after=int(last) if last.isdecimal() and len(last) < 19 else None)
        return StreamingResponse((as_sse(event) async for event in stream), media_type="text/event-stream")

    async def answer(request):
        own, body = child(user_of(request)), await body_of(request)
        await own.answer(request.path_params["id"], str(body.get("name")), body.get("value"), body.get("reason"))
        return Response(status_code=204)

    async def send(request):
        own, body = child(user_of(request)), await body_of(request)
        return JSONResponse({"reached": await own.send(request.path_params["id"], body.get("path"), body.get("text"))})

    routes = [
        Route("/chat", chat, methods=["POST"]),
        Route("/chat", end_chat, methods=["DELETE"]),
        Route("/runs", runs),
        Route("/runs/{id}/events", events),
        Route("/runs/{id}/answers", answer, methods=["POST"]),
        Route("/runs/{id}/messages", send, methods=["POST"]),
    ]
    return Starlette(routes=routes, lifespan=lifespan, exception_handlers={subflows.UsageError: refuse})


async def body_of(request):
    with contextlib.suppress(ValueError):
        if isinstance(body := await request.json(), dict):
            return body
    raise HTTPException(400, "Send a JSON object.")


def as_sse(event):
    """Streamed text has no number. A browser then keeps the last id that it had."""
    id = "" if event.number is None else f"id: {event.number}\n"
    return f"{id}data: {json.dumps(dataclasses.asdict(event))}\n\n"


def refuse(request, error):
    return JSONResponse({"error": str(error)}, 400)


def serve(app, port):
    # An open event stream would keep the server from stopping. Its browser reconnects to another copy.
    uvicorn.run(app, port=port, timeout_graceful_shutdown=1, log_level="warning")


if __name__ == "__main__":
    session = subflows.Session(store=os.environ.get("SUBFLOWS_STORE", "chat.db"), on_close="suspend")
    serve(create_app(session), int(os.environ.get("PORT", "8000")))
