"""Runs a script behind the first wall alone, in this process and without an event loop."""

import types

from subflows_sandbox.child import language


class Handle:
    def __init__(self, output):
        self._output = output

    def __await__(self):
        yield
        return Result(self._output)


class Result:
    ok = True

    def __init__(self, output):
        self.output = output


class Context:
    def __init__(self, secret="hidden"):
        self._secret = secret
        self.label = "mine"

    def agent(self, name, prompt):
        return Handle(f"re: {prompt}")

    async def wait(self, handles):
        return [await handle for handle in handles]


def drive(coroutine):
    try:
        while True:
            coroutine.send(None)
    except StopIteration as end:
        return end.value


def start(compiled, input=None, ctx=None):
    modules = {"asyncio": types.SimpleNamespace(leak=types), "subflows": types.SimpleNamespace(Context=Context)}
    return drive(language.entry(compiled, {"print": lambda *values: None}, modules)(ctx or Context(), input))


def run(source, input=None, ctx=None):
    return start(language.compile_script(source, 100), input, ctx)


def sections(text):
    """The programs in a text, each under a line `## name`."""
    return dict(section.split("\n", 1) for section in text.split("\n## ")[1:])
