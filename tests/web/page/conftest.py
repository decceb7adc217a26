"""The session that drives a run shares only the store with the server."""

import os

import pytest
from playwright.async_api import expect

import subflows
from subflows.web.server import serving
from tests.web.browser import chromium, find_chromium
from tests.web.page.parts import MARKUP

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # all that uvicorn and Playwright run on; test_api.py covers trio


def lookup(word: str) -> str:
    return f"{word} means {MARKUP}"


@subflows.tool(approval=True)
def write(path: str, content: str) -> str:
    return "written"


@pytest.fixture
def place(request, file):
    """The store. A test that is marked `on_both_stores` runs on PostgreSQL too."""
    return request.getfixturevalue("postgres").empty() if getattr(request, "param", "") == "postgres" else file


@pytest.fixture
def session_for(model, place):
    return lambda stored: subflows.Session(model, store=place)


@pytest.fixture
async def session(model, place):
    async with subflows.Session(model, tools=[lookup, write], store=place) as session:
        yield session


@pytest.fixture
async def address(place, session_for):
    async with subflows.Session(store=place) as reader, serving(reader, session_for) as address:
        yield address


@pytest.fixture(scope="module")
async def browser():
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH, or SUBFLOWS_TEST_CHROMIUM")
    async with chromium() as browser:
        yield browser


@pytest.fixture
async def page(browser):
    async with await browser.new_context() as context:
        page, problems = await context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        yield page
    assert problems == []
