"""The owners of runs. Each starts one, answers it, meddles with it, and sees it through to its end."""

import contextlib
from collections import Counter
from dataclasses import dataclass

import anyio

import subflows
from subflows import UsageError
from subflows.core.scheduling.tasks import current_tasks
from subflows.store.store import Store
from tests.simulation import checks
from tests.simulation.hosts import HostGone
from tests.simulation.provider import REPLY_TOKENS, output_for
from tests.simulation.workflows import WRONG, errand

ENDED = ("completed", "failed", "cancelled")
PATIENCE = 7200
"""Seconds. Looking for a batch that was never submitted takes 11 minutes, and may happen several times."""


@dataclass
class Delivery:
    """One call of `notify`."""

    host: object
    notification: subflows.Notification
    restarts: int
    has_returned: bool = False


class Person:
    """Has one run at a time, and reaches it through whichever host is up."""

    def __init__(self, owner, fleet, plan):
        self.owner = owner
        self.world = world = fleet.world
        self.plan = plan
        self.limits = random_limits(world)
        self._fleet = fleet
        self._keeps_away = world.chance(0.5)  # from its run's own host, so all goes through the store
        self._habit = world.random.choice(("waits", "polls", "polls", "reads notifications"))

        # What the checks go by.
        self.run = -1  # which of its runs is under way
        self.ids = []
        self.records = []  # the last of each run
        self.drivers = []  # the host of each attempt
        self.work = []
        self.finished = {}  # when the workflow first had each result
        self.timers = {}  # when each was first set
        self.inbox = []
        self.restarts = 0  # rises before and after each resume, since a run that had ended then asks anew
        self.answered = set()
        self.wrong_answers = Counter()
        self.notes = []  # each message that reached an agent: its run, its text, and the paths
        self.has_cancelled = False

    async def live(self):
        world = self.world
        await world.pause(10)
        await self._start("latest" if world.sometimes("reuse", 0.5) else None)
        record = await self._see_through(until_done=not world.sometimes("reuse", 0.3))
        if "reuse" in world.features:
            self.plan = [*self.plan, world.random.choice(world.stages)]
            began = current_tasks().time()
            await self._start(world.random.choice((record.id, "latest")))
            world.note("reuse", self.owner)
            if world.sometimes("prune", 0.7):
                await world.pause(10)
                world.note("prune beside a run", self.owner, prune(world, self.owner, began))
            await self._see_through(until_done=True)

    def receive(self, host, notification):
        self.world.note("notified", host.name, self.owner, notification.id, notification.question)
        self.inbox.append(Delivery(host, notification, self.restarts))
        return self.inbox[-1]

    # Requests

    async def _once(self, method, *args, **options):
        host = await self._fleet.any_host(rather_not=self.drivers[-1:] if self._keeps_away else ())
        if method in ("start", "resume"):
            options["deps"] = host.desks[self.owner]
        if method not in ("inspect", "wait"):
            self.world.activity.beat()
        with host.request():
            return await getattr(host.child(self.owner), method)(*args, **options)

    async def _request(self, method, *args, **options):
        """For one that is safe to repeat."""
        while True:
            with contextlib.suppress(HostGone):
                return await self._once(method, *args, **options)

    async def _start(self, reuse):
        self.run += 1
        while len(self.ids) == self.run:
            try:
                self.ids.append(await self._once("start", errand, self.plan, limits=self.limits, reuse=reuse))
            except HostGone:
                self.ids += [record.id for record in await self._request("runs") if record.id not in self.ids]

    async def _resume(self, id):
        """A run that seemed interrupted may have ended by the time that this takes effect."""
        self.restarts += 1
        with contextlib.suppress(UsageError):  # it is live, or has completed meanwhile
            with contextlib.suppress(HostGone):
                await self._once("resume", id)
                self.world.note("resume", self.owner, id)
            self.restarts += 1

    # One run

    async def _see_through(self, *, until_done):
        id = self.ids[-1]
        while True:
            async with anyio.create_task_group() as group:
                meddling = anyio.CancelScope()
                group.start_soon(self._meddle, id, meddling)
                if "events" in self.world.features:
                    group.start_soon(self._watch, id)
                with self.world.patience(checks.RUNS_END, f"{id} to end", PATIENCE):
                    record = await self._follow(id)
                meddling.cancel()
            if self.world.failures:
                self.world.scope.cancel()
                await anyio.sleep_forever()
            self.world.note(f"run {record.status}", self.owner, id, record.error)
            checks.check_ending(self, record)
            if record.status != "cancelled":
                await self._await_notification(id, None, record.ended_at)
            if record.status == "completed" or checks.is_out_of_money(record) or not until_done:
                self.records.append(record)
                return record
            await self._resume(id)

    async def _follow(self, id):
        while True:
            record = await self._look(id)
            if record.status in ENDED:
                return record
            for question in record.questions.values():
                await self._answer(id, question)
            if record.status == "interrupted" and self.world.chance(0.3):
                await self._resume(id)
            if not record.questions:
                await self.world.idle()

    async def _look(self, id):
        if self._habit != "waits":
            return await self._request("inspect", id)
        driver = self.drivers[-1] if self.drivers else None
        record = await self._request("wait", id, until="paused")
        checks.check_pause(self, record, driver)
        return record

    async def _answer(self, id, question):
        checks.check_unanswered(self, id, question)
        if self._habit == "reads notifications" and not question.name.startswith("deadline"):
            await self._await_notification(id, question.name, None)
        if self.world.chance(0.5):
            await self.world.pause(3)
        value = True if "approve" in question.name else output_for(self.owner, question.text)
        if question.name.startswith("question") and self.world.sometimes("wrong answer", 0.4):
            value = WRONG
            self.wrong_answers[id, question.name, None] += 1
        try:
            await self._once("answer", id, question.name, value)
        except HostGone:
            pass
        except UsageError as error:
            self.world.note("answer refused", self.owner, question.name, str(error))
        else:
            if value != WRONG:
                self.answered.add((id, question.name))
            self.world.note("wrong answer" if value == WRONG else "answer", self.owner, question.name)

    async def _await_notification(self, id, question, ended_at):
        with self.world.patience(checks.NONE_LOST, f"word of {question or 'the end'} of {id}", PATIENCE / 2):
            while not any(checks.subject_of(each.notification) == (id, question, ended_at) for each in self.inbox):
                if question is not None and question not in (await self._request("inspect", id)).questions:
                    return
                await self.world.idle()

    async def _watch(self, id):
        """As a browser would, which reconnects until it has seen the run end."""
        events = []
        while not events or events[-1].type != "run.ended":
            host = await self._fleet.any_host()
            with contextlib.suppress(HostGone), host.request():
                async for event in host.child(self.owner).events(id, events[-1].number if events else None):
                    if event.number is not None and not host.has_crashed:
                        events.append(event)
            await self.world.idle()
        self.world.note("events read", self.owner, len(events))
        checks.check_events(self, id, events)

    # Meddling

    async def _meddle(self, id, meddling):
        """What has begun is finished, so that no cancel lands in a later attempt."""
        acts = [self._send] * 2 * ("message" in self.world.features)
        acts += [self._trespass] * ("stranger" in self.world.features)
        acts += [self._cancel] * ("cancel" in self.world.features and not self.has_cancelled)
        self.world.random.shuffle(acts)
        with meddling:
            for act in acts:
                await self.world.moments(10)
                with anyio.CancelScope(shield=True), self.world.patience(checks.RUNS_END, act.__name__, PATIENCE):
                    await act(id)

    async def _send(self, id):
        text = f"note-{len(self.world.log)}"
        with contextlib.suppress(HostGone, UsageError):
            paths = await self._once("send", id, "*", text)
            self.notes.append((id, text, paths))
            self.world.note("message", self.owner, text, paths)

    async def _cancel(self, id):
        self.has_cancelled = True
        self.world.note("cancel", self.owner, id)
        await self._request("cancel", id)

    async def _trespass(self, id):
        """Somebody else knows the run's id."""
        host = await self._fleet.any_host()
        stranger = host.session.child("stranger")
        attempts = {
            "inspect": lambda: stranger.inspect(id),
            "wait": lambda: stranger.wait(id),
            "events": lambda: anext(stranger.events(id)),
            "answer": lambda: stranger.answer(id, "question-0", "no"),
            "send": lambda: stranger.send(id, "*", "note-stranger"),
            "cancel": lambda: stranger.cancel(id),
            "resume": lambda: stranger.resume(id),
            "reuse": lambda: stranger.start(errand, self.plan, reuse=id),
        }
        name = self.world.random.choice(list(attempts))
        with contextlib.suppress(HostGone), host.request():
            await checks.check_refused(self.world, stranger, name, attempts[name])


def random_limits(world):
    if "run budget" not in world.features:
        return None
    tokens = world.random.randint(1, 10) * REPLY_TOKENS + 500
    if world.chance(0.5):
        return subflows.Limits(token_budget=tokens)
    return subflows.Limits(cost_budget=tokens * 2e-6)


def prune(world, owner, before):
    """As `subflows prune` does."""
    with contextlib.closing(Store(world.store)) as store:
        store.open(current_tasks())
        return store.prune(owner, before, ENDED)
