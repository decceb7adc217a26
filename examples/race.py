"""Ask for the same thing three ways, keep the first good answer, and stop paying for the others.

subflows run examples/race.py "Why does my cron job work in a shell but not from cron?"
"""

import pydantic

import subflows

ANGLES = {
    "likeliest": "Give the most likely cause.",
    "simplest": "Give the cause that is quickest to rule out.",
    "overlooked": "Give the cause that people tend to overlook.",
}


class Diagnosis(pydantic.BaseModel):
    cause: str = pydantic.Field(min_length=1, max_length=200)
    check: str = pydantic.Field(min_length=1, max_length=200, description="How to confirm it.")


async def main(ctx: subflows.Context, problem: str) -> Diagnosis:
    racers = [ctx.agent(name, f"{problem}\n\n{angle}", Diagnosis, timeout=120) for name, angle in ANGLES.items()]
    while True:
        result, racers = await ctx.wait(racers, "first")
        if result.ok or not racers:  # a racer that failed does not end the race
            break
    for loser in racers:
        loser.cancel()  # or they would run to their end
    return result.unwrap()
