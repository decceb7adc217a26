"""A model whose calls end when the test says so."""

from collections import defaultdict

import anyio

from subflows.core.jobs import messages
from subflows.core.records import run_of
from subflows.testing import FakeModel


def echo(request):
    if request.name.startswith("fail"):
        raise RuntimeError("the model broke")
    return f"re: {request.prompt}"


class Stage(FakeModel):
    """Answers like `echo`. A job whose name starts with `held` waits for `release(path)`."""

    def __init__(self, answer=echo):
        super().__init__(self.play)
        self.answer = answer
        self.entered = defaultdict(anyio.Event)
        self.released = defaultdict(anyio.Event)
        self.interrupted = []
        self.flying = self.peak = 0

    async def play(self, request):
        self.entered[request.path].set()
        self.flying += 1
        self.peak = max(self.peak, self.flying)
        try:
            if request.name.startswith("held"):
                await self.released[request.path].wait()
        except anyio.get_cancelled_exc_class():
            self.interrupted.append(request.path)
            raise
        finally:
            self.flying -= 1
        return self.answer(request)

    async def called(self, *paths):
        for path in paths:
            await self.entered[path].wait()

    def release(self, *paths):
        for path in paths:
            self.released[path].set()

    @property
    def paths(self):
        return [request.path for request in self.requests]


def cancel_job(session, id, path):
    """As the inspector's button does."""
    messages.deliver(
        run_of(session.workflows[id]), messages.SentMessage(0, path, "", is_from_model=False, cancels=True)
    )


def statuses(record):
    return {path: job.status for path, job in record.jobs.items()}
