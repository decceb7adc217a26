"""The routes."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import anyio
import anyio.to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from subflows.core.errors import StoreError, SubflowsError, UsageError, unknown
from subflows.core.jobs.messages import SentMessage
from subflows.core.records import RunStatus
from subflows.exports import tables
from subflows.exports.jobs import matching
from subflows.exports.recordings import as_recording
from subflows.session import Session, parts_of
from subflows.store.reading.snapshots import ORIGINS, RunSnapshot
from subflows.web import bills, changes, logs, reports, rows, scores
from subflows.web.outline import STATES, STATUSES
from subflows.web.page import assemble
from subflows.web.reports import NotFound, encode
from subflows.web.resumes import Resumes

MAX_BODY = 2**20
MAX_PAGE = 1000
_LAST = 2**31 - 1
_POLL_SECONDS = 0.2
_BEAT_SECONDS = 2
"""A stream is never quiet for much longer, so the page can tell a quiet run from a silent server."""
_CANCEL_SECONDS = 10
_QUESTIONS = 20
"""In what is sent at each change of a run, which may have thousands."""
_EXPORTS = {"jsonl": (tables.as_jsonl, "jsonl"), "csv": (tables.as_csv, "csv"), "replay": (as_recording, "yaml")}


class Api:
    def __init__(self, session: Session, resumes: Resumes) -> None:
        parts = parts_of(session)
        assert parts.backend.store is not None
        self.session = session
        self.send_message = parts.backend.store.send
        self.read = parts.backend.store.read
        self.store = parts.backend.store.blocking
        self.owner = parts.owner
        self.resumes = resumes
        self.comparisons = changes.Comparisons(self.store)
        self.html, self.policy = assemble()
        self.closing = False
        """Set it to end every stream."""
        run = "/api/runs/{id}"
        routes = [
            Route("/", self.page),
            Route("/api/runs", self.runs),
            Route(run, self.run),
            Route(f"{run}/stream", self.stream),
            Route(f"{run}/jobs", self.jobs),
            Route(f"{run}/jobs/{{index}}", self.job),
            Route(f"{run}/rows", self.rows),
            Route(f"{run}/costs", self.costs),
            Route(f"{run}/comparison", self.comparison),
            Route(f"{run}/changes", self.changes),
            Route(f"{run}/evaluation", self.evaluation),
            Route(f"{run}/wrong", self.wrong),
            Route(f"{run}/export", self.export),
            Route(f"{run}/events", self.events),
            Route(f"{run}/logs", self.logs),
            Route(f"{run}/workflow", self.workflow),
            Route(f"{run}/values", self.values),
            Route(f"{run}/artifacts/{{sha256}}", self.artifact),
            Route(f"{run}/answer", self.answer, methods=["POST"]),
            Route(f"{run}/send", self.send, methods=["POST"]),
            Route(f"{run}/jobs/{{index}}/cancel", self.cancel_job, methods=["POST"]),
            Route(f"{run}/cancel", self.cancel, methods=["POST"]),
            Route(f"{run}/resume", self.resume, methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={SubflowsError: _refuse, HTTPException: _refuse})

    async def _find(self, request: Request) -> RunSnapshot:
        try:
            return await self.read(self.store.run, self.owner, request.path_params["id"])
        except UsageError as error:
            raise NotFound(str(error)) from None

    async def _report(self, request: Request, report: Callable[..., Any], *arguments: Any) -> Response:
        return _json(await self.read(report, (await self._find(request)).with_earlier_jobs(), *arguments))

    async def page(self, request: Request) -> Response:
        return HTMLResponse(self.html, headers={"content-security-policy": f"{self.policy}; frame-ancestors 'none'"})

    async def runs(self, request: Request) -> Response:
        query = request.query_params
        before = query.get("before") or None
        status, limit = _status(request, get_args(RunStatus)), _limit(request, 50)
        return _json(
            await self.read(reports.listing, self.store, self.owner, status, query.get("name", ""), before, limit)
        )

    async def run(self, request: Request) -> Response:
        return _json(await self.read(reports.details, await self._find(request)))

    async def _changed_run(self, request: Request) -> Response:
        return _json(await self.read(reports.details, await self._find(request), _QUESTIONS))

    async def stream(self, request: Request) -> Response:
        await self._find(request)
        return StreamingResponse(self._changes(request), media_type="text/event-stream")

    async def _changes(self, request: Request) -> AsyncIterator[str]:
        """Goes on after the run ends, since it may be resumed."""
        last, beat = None, anyio.current_time() + _BEAT_SECONDS
        while not self.closing:
            began = anyio.current_time()
            try:
                run = await self._find(request)
                now = await self.read(self.store.versions, [run.number]), run.updated_at, run.status, run.live
                report = None if now == last else await self.read(reports.details, run, _QUESTIONS)
            except SubflowsError:  # whoever reconnects is told why
                return
            if report is not None:
                yield f"retry: 1000\ndata: {encode(report)}\n\n"
            last = now
            look = anyio.current_time() + max(_POLL_SECONDS, 4 * (anyio.current_time() - began))  # fewer if it is huge
            while beat < look:
                await anyio.sleep_until(beat)
                yield "event: beat\ndata:\n\n"
                beat = anyio.current_time() + _BEAT_SECONDS
            await anyio.sleep_until(look)

    async def jobs(self, request: Request) -> Response:
        query = replace(_query(request), status=_status(request, STATUSES), only_jobs=True)
        return await self._report(request, rows.rows, query)

    async def job(self, request: Request) -> Response:
        return await self._report(request, reports.job, _number("a job's index", request.path_params["index"]))

    async def rows(self, request: Request) -> Response:
        given = request.query_params
        state, start = _status(request, (*STATES, *ORIGINS)), _number("start", given.get("start") or "0")
        query = replace(_query(request), state=state, map=given.get("map"), start=start)
        return await self._report(request, rows.rows, query)

    async def costs(self, request: Request) -> Response:
        run, under = (await self._find(request)).with_earlier_jobs(), request.query_params.get("under", "")
        return _json(await anyio.to_thread.run_sync(bills.costs, run, under, _offset(request)))  # frees the reader

    async def comparison(self, request: Request) -> Response:
        return await self._compare(request, self.comparisons.jobs)

    async def changes(self, request: Request) -> Response:
        return await self._compare(request, self.comparisons.groups)

    async def _compare(self, request: Request, report: Callable[..., Any]) -> Response:
        run, given = await self._find(request), request.query_params
        other = await self.read(self.store.run, self.owner, given.get("with", ""))
        path, part, group = given.get("path", ""), given.get("part"), given.get("group")
        query = changes.Query(_offset(request), path, part, group, anew="anew" in given)
        return _json(await anyio.to_thread.run_sync(report, other, run, query))

    async def evaluation(self, request: Request) -> Response:
        return await self._report(request, scores.evaluation)

    async def wrong(self, request: Request) -> Response:
        variant = request.query_params.get("variant", "")
        return await self._report(request, scores.wrong_cases, variant, _offset(request))

    async def export(self, request: Request) -> Response:
        run, format = await self._find(request), request.query_params.get("format", "jsonl")
        if format not in _EXPORTS:
            raise unknown("format", format, _EXPORTS)
        write, extension = _EXPORTS[format]
        pieces = (piece.encode(errors="backslashreplace") for piece in write(run, matching(run, None)))
        headers = {"content-disposition": f'attachment; filename="{run.id}.{extension}"'}
        return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")

    async def events(self, request: Request) -> Response:
        query = request.query_params
        types = [type for type in query.get("type", "").split(",") if type]
        if len(types) > 20 or not all(type.isprintable() for type in types):
            raise UsageError("type takes up to 20 types of events, such as log,job.ended.")
        after = _number("after", query.get("after") or "0", most=2**53)
        return await self._report(request, reports.events, after, types, _limit(request, MAX_PAGE))

    async def logs(self, request: Request) -> Response:
        query = request.query_params
        after = _number("after", query.get("after") or "0", most=2**53)
        before = _number("before", query["before"], most=2**53) if "before" in query else None
        find, limit = query.get("find", ""), _limit(request, MAX_PAGE)
        return await self._report(request, logs.stretch, after, before, find, limit)

    async def workflow(self, request: Request) -> Response:
        return await self._report(request, reports.workflow)

    async def values(self, request: Request) -> Response:
        return await self._report(request, reports.value_texts if "text" in request.query_params else reports.values)

    async def artifact(self, request: Request) -> Response:
        run = await self._find(request)
        content = await self.read(reports.artifact, run, self.store, request.path_params["sha256"])
        return Response(content, headers={"content-disposition": "attachment"}, media_type="application/octet-stream")

    async def answer(self, request: Request) -> Response:
        run, body = await self._find(request), await _body(request)
        if not isinstance(body, dict) or not isinstance(body.get("name"), str) or "value" not in body:
            raise UsageError('an answer is a JSON object such as {"name": "approve", "value": true}.')
        asked = (await self.read(run.questions_named, [body["name"]])).get(body["name"])
        if asked is not None and body.get("fingerprint", asked.fingerprint) != asked.fingerprint:
            raise UsageError("the question has changed since it was shown. Read it again, and then answer it.")
        await self.session.answer(run.id, body["name"], body["value"], body.get("reason"))
        return await self._changed_run(request)

    async def send(self, request: Request) -> Response:
        run, body = await self._find(request), await _body(request)
        if not isinstance(body, dict) or not body.keys() >= {"path", "text"}:
            raise UsageError('a message is a JSON object such as {"path": "review/*", "text": "Be brief."}.')
        return _json({"reached": await self.session.send(run.id, body["path"], body["text"])})

    async def cancel_job(self, request: Request) -> Response:
        run = (await self._find(request)).with_earlier_jobs()
        row = await self.read(reports.row_at, run, _number("a job's index", request.path_params["index"]))
        if request.query_params.get("path", row.path) != row.path:
            raise UsageError("the run was resumed, and its jobs have new numbers. Open the job again.")
        await self.send_message(self.owner, run.id, SentMessage(0, row.path, "", is_from_model=False, cancels=True))
        return await self._changed_run(request)

    async def cancel(self, request: Request) -> Response:
        await self._find(request)
        with anyio.move_on_after(_CANCEL_SECONDS):  # a driver that is slow to stop has been told all the same
            await self.session.cancel(request.path_params["id"])
        return await self._changed_run(request)

    async def resume(self, request: Request) -> Response:
        run = await self._find(request)
        await self.resumes.start(run.id, await self.read(lambda: run.definition))
        return await self._changed_run(request)


def _json(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = _json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    status = 404 if isinstance(error, NotFound) else 503 if isinstance(error, StoreError) else 400
    return _json({"error": str(error)}, status)


async def _body(request: Request) -> Any:
    body = bytearray()
    async with contextlib.aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > MAX_BODY:
                raise HTTPException(413, f"the body is over {MAX_BODY:,} bytes. Send a shorter answer.")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise UsageError('the body is not JSON. Send an object such as {"name": "approve", "value": true}.') from None


def _number(name: str, text: str, least: int = 0, most: int = _LAST) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 16 and least <= int(text) <= most):
        raise UsageError(f"{name} must be a whole number from {least} to {most}; got {text[:40]!r}.")
    return int(text)


def _query(request: Request) -> rows.Query:
    given = request.query_params
    folds = filter(None, given.get("fold", "").split(","))
    toggled = {-_number("fold", each[1:]) if each[0] == "-" else _number("fold", each) for each in folds}
    return rows.Query(_offset(request), _limit(request, 100), path=given.get("path", ""), toggled=toggled)


def _offset(request: Request) -> int:
    return _number("offset", request.query_params.get("offset") or "0")


def _limit(request: Request, default: int) -> int:
    return _number("limit", request.query_params.get("limit") or str(default), 1, MAX_PAGE)


def _status(request: Request, choices: Sequence[str]) -> str | None:
    status = request.query_params.get("status") or None
    if status is not None and status not in choices:
        raise unknown("status", status, choices)
    return status
