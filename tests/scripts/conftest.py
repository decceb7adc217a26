import textwrap

import pytest

import subflows
from subflows.scripts import processes


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """Every process that the test starts. None may be left, even as a zombie."""
    started, spawn = [], processes.spawn

    def recording(role):
        started.append(spawn(role))
        return started[-1]

    monkeypatch.setattr(processes, "spawn", recording)
    yield started
    assert [child.pid for child in started if child.returncode is None] == []


@pytest.fixture
def run(session):
    """Runs a source, whose first line is the one after the opening quotes."""

    async def run(source, input=None, **limits):
        script = subflows.Script(textwrap.dedent(source).lstrip("\n"))
        return await session.run(script, input, limits=subflows.Limits(**limits))

    return run


_UNGUARDED = """
import types, subflows_sandbox.child.language as language
language.compile_script = lambda source, _: types.SimpleNamespace(code=compile(source, "<script>", "exec"))
language.preload = lambda compiled: [__import__(name) for name in ("ctypes", "socket", "subprocess", "resource")]
language.explain = lambda error, compiled: (repr(error), None, None, None)
language.entry = lambda compiled, provided, *rest: exec(compiled.code, provided) or provided["main"]
"""


@pytest.fixture
def no_first_wall(monkeypatch):
    """Scripts run as plain Python, as if one had escaped the language."""
    before, _, after = processes.BOOT.partition("from subflows_sandbox")
    monkeypatch.setattr(processes, "BOOT", f"{before}{_UNGUARDED}from subflows_sandbox{after}")
