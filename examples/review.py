"""Draft, review and revise until the reviewer is content.

subflows run examples/review.py "Tell customers that exports were down for an hour on Monday."
"""

import pydantic

import subflows

ROUNDS = 3


class Review(pydantic.BaseModel):
    advice: str = pydantic.Field(max_length=300, description="The one change that would help most.")
    ready: bool


async def main(ctx: subflows.Context, brief: str) -> str:
    draft = await ctx.agent("draft-1", brief, system="You write clear notices of at most three sentences.")
    for round in range(1, ROUNDS + 1):
        # A fresh reviewer each round sees only the text. The writer keeps its conversation.
        prompt = f"The brief: {brief}\n\nThe draft:\n{draft.unwrap()}\n\nIs it ready to send?"
        review = (await ctx.agent(f"review-{round}", prompt, Review)).unwrap()
        if review.ready:
            break
        ctx.log(f"round {round}: {review.advice}")
        revised = await ctx.agent(f"draft-{round + 1}", f"Rewrite it. {review.advice}", resume=draft.id)
        if not revised.ok:
            break
        draft = revised
    return draft.unwrap()
