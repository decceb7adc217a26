"""Answering questions in the page."""

import datetime
import decimal
import json
import random
from typing import Literal

import pydantic
import pytest
from playwright.async_api import expect

from subflows.testing import call
from tests.web.page.parts import MARKUP, button, on_both_stores, row

pytestmark = pytest.mark.anyio


async def asks(ctx, schema):
    return (await ctx.ask("q", "Well?", schema)).unwrap()


async def opened(page, address, session, schema):
    id = await session.start(lambda ctx: asks(ctx, schema))
    await page.goto(f"{address}#/{id}")
    return id


class Street(pydantic.BaseModel):
    city: str = "Oslo"


class Order(pydantic.BaseModel):
    coupon: str | None = "WELCOME10"
    note: str = "none"
    copies: int | None = 3
    weight: float | None = 1.5
    tags: list[str] = ["new"]
    street: Street | None = Street(city="Lima")
    home: Street = Street(city="Bern")
    size: Literal["S", "M"] | None = "M"
    price: decimal.Decimal
    kept: list[str] = pydantic.Field(default_factory=lambda: ["made"])


async def test_a_cleared_field_is_empty_or_null_and_never_its_default(page, address, session):
    id = await opened(page, address, session, Order)
    typed = {"Coupon": "", "Note": "", "Copies": "", "Weight": "null", "Tags": "", "Price": "0.12345678901234567890123"}
    for label, text in typed.items():
        await page.get_by_label(label).fill(text)
    await page.get_by_label("Fill this in").uncheck()
    await page.get_by_role("radio", name="None").check()
    await button(page, "Send answer").click()
    cleared = dict.fromkeys(("coupon", "copies", "weight", "street", "size"))
    assert (await session.wait(id)).result == Order(**cleared, note="", tags=[], kept=[], price=typed["Price"])


class Stay(pydantic.BaseModel):
    arrive: datetime.date
    leave: datetime.date
    guests: list[Street] = []

    @pydantic.model_validator(mode="after")
    def in_order(self):
        if self.leave < self.arrive:
            raise ValueError("you can't leave before you arrive")
        return self


@on_both_stores
async def test_an_answer_that_the_run_refuses_shows_why_and_keeps_its_values(page, address, session):
    id = await opened(page, address, session, Stay)
    await page.get_by_text("Schema", exact=True).click()
    await expect(page.locator("details")).to_contain_text('"city"')
    await page.get_by_label("Arrive").fill("31/12/2026")
    await page.get_by_label("Leave").fill("2026-01-01")
    await button(page, "Send answer").click()
    await expect(page.locator(".question")).to_contain_text("valid date")
    await expect(page.get_by_label("Arrive")).to_have_value("31/12/2026")
    await page.get_by_label("Arrive").fill("2026-12-31")
    await button(page, "Send answer").click()
    await expect(page.locator(".question")).to_contain_text("leave before you arrive")
    await page.reload()
    await expect(page.get_by_label("Arrive")).to_have_value("2026-12-31")
    await page.get_by_label("Leave").fill("2027-01-02")
    await button(page, "Send answer").click()
    assert (await session.wait(id)).result.leave == datetime.date(2027, 1, 2)


async def test_a_double_click_gives_one_answer_and_a_refusal_has_a_reason(page, address, session, model):
    content = "\n".join(f"line {number}" for number in range(60))
    calls = [call("write", path=name, content=content) for name in "ab"]
    model.answer = lambda request: calls if len(request.messages) == 1 else request.messages[-1]["content"]
    id = await session.start(lambda ctx: ctx.agent("a", "p", tools=["write"]))
    await page.goto(f"{address}#/{id}")
    cards = page.locator(".question")
    await expect(cards).to_have_count(2)
    assert await cards.first.locator("pre").last.text_content() == content
    assert await cards.first.locator(".asked").evaluate("node => node.scrollHeight <= node.clientHeight")
    for card in await cards.all():
        await card.get_by_role("radio", name="Yes").check()
    await button(page, "Send answer").first.dblclick(delay=150)
    await expect(cards).to_have_count(1)
    assert len((await session.wait(id, "paused")).questions) == 1
    await page.get_by_role("radio", name="No").check()
    await page.get_by_label("Reason").fill("not that file")
    await page.keyboard.press("Control+Enter")
    await session.wait(id)
    assert "not that file" in json.dumps(model.requests[-1].messages)


async def test_a_parked_runs_answer_is_shown_after_a_reload(page, address, session):
    async with session.child() as child:
        id = (await child.wait(await child.start(lambda ctx: asks(ctx, None)), "paused")).id
    await page.goto(f"{address}#/{id}/jobs/0")
    await page.get_by_label("Your answer").fill("the blue one")
    await button(page, "Send answer").click()
    await expect(row(page, "q")).to_contain_text("answered")
    await page.reload()
    for shown in (page.locator(".question"), page.get_by_role("complementary")):
        await expect(shown).to_contain_text("answered")
        await expect(shown).to_contain_text("the blue one")


async def test_typing_goes_on_while_the_run_changes(page, address, session, model):
    async def flow(ctx):
        question = ctx.ask("q", "Well?")
        await ctx.agent("held", "x")
        return (await question).unwrap()

    id = await session.start(flow)
    await page.goto(f"{address}#/{id}")
    await page.get_by_label("Your answer").press_sequentially("the blue")
    model.release("held")
    await expect(page.get_by_role("status")).to_have_text("paused")
    await page.keyboard.type(" one")
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_role("status")).to_have_text("completed")
    assert (await session.wait(id)).result == "the blue one"


class Deploy(pydantic.BaseModel):
    target: str = "production"
    wipe: bool = True


def posts_of(page):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.post_data_json))
    return posts


@pytest.mark.parametrize("key", ["Control+Enter", "Enter"])
async def test_a_key_that_is_pressed_twice_gives_one_answer(page, address, session, key):
    async def flow(ctx):
        return [each.output for each in await ctx.wait([ctx.ask(name, "Where to?", Deploy) for name in "ab"])]

    id, posts = await session.start(flow), posts_of(page)
    await page.goto(f"{address}#/{id}")
    await expect(page.locator("form")).to_have_count(2)
    await page.get_by_label("Target").first.fill("staging")
    await page.keyboard.press(key)
    await page.keyboard.press(key)
    await expect(page.locator("form")).to_have_count(1)
    await expect(page.get_by_role("heading", level=1)).to_be_focused()
    await page.keyboard.press(key)
    await page.get_by_label("Target").fill("two")
    await page.keyboard.press("Shift+Enter")
    await page.keyboard.type("lines")
    await button(page, "Send answer").click()
    assert (await session.wait(id)).result == [Deploy(target="staging"), Deploy(target="two\nlines")]
    assert len(posts) == 2


async def test_an_action_is_refused_if_what_was_shown_has_changed(page, address, session):
    id = await opened(page, address, session, None)
    await session.wait(id, "paused")
    stale = {"name": "q", "fingerprint": "of an older question", "value": "yes"}
    answer = await page.request.post(f"{address}api/runs/{id}/answer", data=stale)
    cancel = await page.request.post(f"{address}api/runs/{id}/jobs/0/cancel?path=another")
    assert (answer.status, cancel.status, list((await session.inspect(id)).questions)) == (400, 400, ["q"])


async def test_a_long_form_shows_why_it_was_refused_and_where(page, address, session):
    parts = {f"part{number}": (str, "x") for number in range(25)}
    await opened(page, address, session, pydantic.create_model("Long", due=datetime.date, weight=float, **parts))
    await page.get_by_label("Due").fill("01/03/2027")
    for reason, label in (("Weight needs a value", "Weight"), ("valid date", "Due")):
        await page.get_by_label("Part24").fill("y")
        await button(page, "Send answer").click()
        await expect(page.get_by_role("alert").filter(has_text=reason)).to_be_in_viewport(ratio=0.9)
        await expect(page.get_by_label(label)).to_be_in_viewport()
        await expect(page.get_by_label(label)).to_be_focused()
        await page.get_by_label("Weight").fill("1")


class Made(pydantic.BaseModel):
    cc: list[str] = pydantic.Field(default_factory=lambda: ["team"])
    bcc: list[str] = pydantic.Field(default_factory=lambda: ["boss"])
    title: str = pydantic.Field(default_factory=lambda: "made")
    extra: dict[str, int] = pydantic.Field(default_factory=lambda: {"made": 1})
    copies: int = pydantic.Field(default_factory=lambda: 7)
    sheets: int = pydantic.Field(default_factory=lambda: 7)
    home: Street = pydantic.Field(default_factory=lambda: Street(city="Bern"))


async def test_a_default_that_the_form_cannot_show_applies_only_where_it_says_so(page, address, session):
    id = await opened(page, address, session, Made)
    await page.get_by_label("Bcc").fill("dropped")
    await page.locator("[data-path=bcc]").get_by_label("Leave out").check()
    await expect(page.get_by_label("Bcc")).to_have_value("")
    await page.get_by_label("Sheets").fill("2")
    left = await page.locator(".entry:has(> .leave :checked)").evaluate_all("all => all.map(one => one.dataset.path)")
    assert left == ["bcc", "copies", "home"]
    await expect(page.get_by_label("City")).to_be_hidden()
    await button(page, "Send answer").click()
    assert (await session.wait(id)).result == Made(cc=[], title="", extra={}, sheets=2)


async def test_a_half_filled_form_goes_to_json_and_back_with_all_that_was_typed(page, address, session):
    id = await opened(page, address, session, Order)
    await page.get_by_label("Note").fill("A long note")
    await page.get_by_label("Weight").fill("1,5")
    await button(page, "Edit as JSON").click()
    box = page.get_by_label("Your answer")
    draft = json.loads(await box.input_value())
    assert (draft["note"], draft["weight"], draft["price"]) == ("A long note", "1,5", None)
    for text, problem in (("{", "is not JSON"), (json.dumps(draft | {"odd": 1}), "no fields for all")):
        await box.fill(text)
        await button(page, "Use the form").click()
        await expect(page.locator(".problem")).to_contain_text(problem)
        await expect(box).to_have_value(text)
    await box.fill(json.dumps(draft | {"price": 2, "tags": ["two\nlines"]}))
    await button(page, "Use the form").click()
    await expect(page.get_by_label("Weight")).to_have_value("1,5")
    await page.get_by_label("Weight").fill("2.5")
    await page.keyboard.press("Enter")
    assert (await session.wait(id)).result == Order(
        note="A long note", weight=2.5, price=2, tags=["two\nlines"], kept=[]
    )


TEXTS = ["plain", " padded ", "null", "12", 'say "hi"', "two\nlines", "é😀", MARKUP]
KINDS = {
    "text": ({"type": "string"}, lambda dice: dice.choice(TEXTS)),
    "whole": ({"type": "integer"}, lambda dice: dice.choice([0, -7, 2**70, dice.randrange(999)])),
    "number": ({"type": "number"}, lambda dice: dice.choice([0.0, 2.0, -1e-9, dice.random()])),
    "flag": ({"type": "boolean"}, lambda dice: dice.random() < 0.5),
    "choice": ({"enum": ["a", "b", "c"]}, lambda dice: dice.choice("abc")),
    "lines": ({"type": "array", "items": {"type": "string"}}, lambda dice: dice.sample(TEXTS[:5], dice.randrange(3))),
    "json": ({"type": "array"}, lambda dice: dice.sample([None, 1.0, {"7": 1, "3": []}, "x"], dice.randrange(4))),
}


def random_field(dice, names, depth=0):
    """A schema, the value to enter, and the entries that make it."""
    name, is_nullable = f"f{next(names)}x", dice.random() < 0.4
    if depth < 2 and dice.random() < 0.25:
        schema, value, entries = random_object(dice, names, depth + 1)
        return name, schema, value, entries
    kind = dice.choice(list(KINDS))
    schema, draw = KINDS[kind]
    schema = {"anyOf": [schema, {"type": "null"}]} if is_nullable else dict(schema)
    if dice.random() < 0.6:
        schema["default"] = draw(dice) or {"lines": ["x"]}.get(kind) or draw(dice)  # a blank field can't be cleared
    value = None if is_nullable and dice.random() < 0.4 else draw(dice)
    if value == [] and is_nullable and kind == "lines":  # a blank field that may be null is null
        value = None
    return name, schema, value, [(name, kind, value)]


def random_object(dice, names, depth=0):
    fields = [random_field(dice, names, depth) for _ in range(dice.randint(1, 4))]
    schema = {
        "type": "object",
        "properties": {name: inner for name, inner, _, _ in fields},
        "required": [name for name, inner, _, _ in fields if "default" not in inner],
    }
    return schema, {name: value for name, _, value, _ in fields}, [entry for *_, inner in fields for entry in inner]


async def enter(page, name, kind, value):
    if kind in ("flag", "choice"):
        word = {True: "Yes", False: "No", None: "None"}.get(value, value)
        await page.get_by_role("group", name=name).get_by_role("radio", name=word, exact=True).check()
    elif value is None or kind == "text":
        await page.get_by_label(name).fill(value or "")
    else:
        await page.get_by_label(name).fill("\n".join(value) if kind == "lines" else json.dumps(value))


async def test_whatever_is_entered_in_a_random_form_is_what_the_workflow_gets(page, address, session):
    for seed in range(12):
        schema, value, entries = random_object(random.Random(seed), iter(range(1000)))
        id = await opened(page, address, session, schema)
        for entry in entries:
            await enter(page, *entry)
        await button(page, "Send answer").press("Enter")
        await expect(page.get_by_role("status")).to_have_text("completed")
        given = (await session.wait(id)).result
        assert json.dumps(given, sort_keys=True) == json.dumps(value, sort_keys=True), seed  # so that 2.0 is not 2
