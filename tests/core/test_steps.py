import contextvars
import datetime
import math
import sys
import threading

import pydantic
import pytest

pytestmark = pytest.mark.anyio


class Point(pydantic.BaseModel):
    x: int = pydantic.Field(alias="X")


def typed() -> list[Point]:
    return [Point(X=1)]


def quoted() -> "dict[int, datetime.date]":
    return {1: datetime.date(2020, 1, 2)}


def raw() -> bytes:
    return b"\xff\x00"


def endless() -> float:
    return math.inf


def liar() -> int:
    return "many"


async def run_step(session, function, *args):
    return await session.run(lambda ctx: ctx.step("step", function, *args))


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (typed, [Point(X=1)]),
        (quoted, {1: datetime.date(2020, 1, 2)}),
        (raw, b"\xff\x00"),
        (endless, math.inf),
        (lambda: (1, {2: Point(X=3)}), [1, {"2": {"x": 3}}]),
        (lambda: None, None),
    ],
)
async def test_the_workflow_gets_the_decoded_copy(session, function, output):
    assert (await run_step(session, function)).unwrap() == output


@pytest.mark.parametrize("function", [object, lambda: threading.Lock(), liar, lambda: iter([1])])
async def test_a_result_that_is_not_json_fails_the_job_with_the_reason(session, function):
    result = await run_step(session, function)
    assert (result.error_kind, "can't be kept as JSON" in result.error) == ("exception", True)


async def test_a_sync_step_runs_in_a_thread_with_the_callers_context(session):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")

    async def on_loop():
        return threading.get_ident()

    thread, seen = (await run_step(session, lambda: (threading.get_ident(), variable.get()))).output
    assert (thread != threading.get_ident(), seen) == (True, "mine")
    assert (await run_step(session, on_loop)).output == threading.get_ident()
    assert (await run_step(session, lambda: on_loop())).output == threading.get_ident()


async def test_an_exit_in_a_step_fails_only_that_job(session):
    assert (await run_step(session, sys.exit, 3)).error == "SystemExit: 3"
