"""A run of many batches, for processes that are killed."""

import contextlib
import os
import random
import threading

import subflows
from subflows.agents.batches import batches
from subflows.store.coordination import leases
from tests.models.batch_server import model_for

KILLS, STAGES, JOBS = 20, 20, 5
EXPECTED = [f"re: {stage}.{job}" for stage in range(STAGES) for job in range(JOBS)]


async def stages(ctx):
    outputs = []
    for stage in range(STAGES):
        results = await ctx.wait([ctx.agent(f"{stage}.{job}", f"{stage}.{job}") for job in range(JOBS)])
        outputs += [result.unwrap() for result in results]
    return outputs


class Killer:
    """A `BatchServer`'s hook. It kills its victim before or after a seeded step, which is then lost or not."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        steps = ["create", "create", "poll", "results", "delete"] * 2
        self.points = self.random.sample([(step, is_done) for step in steps for is_done in (False, True)], KILLS)
        self.victim = None
        self.has_killed = threading.Event()

    def aim(self, victim):
        self.has_killed.clear()
        self.victim = victim

    def __call__(self, step, is_done):
        if self.victim is None or (step, is_done) != self.points[-1]:
            return None
        victim, self.victim = self.victim, None
        victim.kill()
        victim.wait()
        self.points.pop()
        self.has_killed.set()
        return self.random.choice([None, "drop"])


def hasty_model(provider, url):
    batches.GATHER_SECONDS, batches.POLL_SECONDS = 0.01, (0.02, 0.02)
    batches.LISTING_SECONDS = -batches.SUBMIT_SECONDS  # this server lists a batch at once
    return model_for(provider, url)


@contextlib.asynccontextmanager
async def worker():
    leases.MAX_DEATHS = KILLS + 1
    yield {"model": hasty_model(os.environ["BATCH_PROVIDER"], os.environ["BATCH_URL"]), "saved": {"stages": stages}}


async def start_or_resume(provider, url, store):
    async with subflows.Session(hasty_model(provider, url), store=store) as session:
        id = await session.resume("workflow-1", stages) if await session.runs() else await session.start(stages)
        record = await session.wait(id)
        return record.result or record.error, record.usage.cost
