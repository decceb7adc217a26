"""What a cluster's workers offer: subflows worker --project examples/cluster --app app:options"""

import subflows


async def publish(ctx: subflows.Context, topic: str) -> str:
    draft = (await ctx.agent("draft", f"Write a note on {topic}.")).unwrap()
    approved = await ctx.ask("approve", f"Send this?\n{draft}", bool)
    return draft if approved.output else "withdrawn"


options = {"saved": {"publish": publish}, "limits": subflows.Limits(max_concurrency=8)}
