"""A model with a provider's habits, for a fake clock. `FakeModel` won't do: its failures are never retried."""

import anyio

from subflows import Reply, Usage


class Provider:
    """`behave(request)` raises, returns a `Reply`, or returns the length of the answer in tokens."""

    price = (1e-6, 4e-6)

    def __init__(self, behave=lambda request: 20, latency=0.05, **attributes):
        self.behave = behave
        self.latency = latency
        self.sent = []
        self.tokens = self.flying = self.peak = 0
        vars(self).update(attributes)

    async def complete(self, request):
        self.sent.append((anyio.current_time(), request))
        self.flying += 1
        self.peak = max(self.peak, self.flying)
        try:
            await anyio.sleep(0.002)
            wanted = self.behave(request)
            await anyio.sleep(self.latency - 0.002)
        finally:
            self.flying -= 1
        if isinstance(wanted, Reply):
            return wanted
        written = min(wanted, request.max_output_tokens or wanted)
        usage = Usage(sum(len(message["content"] or "") for message in request.messages) // 4 + 3, written)
        self.tokens += usage.input_tokens + written
        return Reply("word " * written, usage=usage, finish="stop" if written == wanted else "length")


async def fan(ctx, count):
    return await ctx.wait([ctx.agent(f"job-{i}", "a question " * 20) for i in range(count)])
