"""The first wall alone keeps a script from the host's objects, and from files, sockets and processes."""

import builtins
import functools
import operator
import os
import socket
import string
import types
import typing
from pathlib import Path

import pytest

from subflows_sandbox.child import language
from subflows_sandbox.child.language.attributes import is_guarded
from subflows_sandbox.child.language.modules import PERMITTED
from tests.sandbox.language_runs import Context, run, sections

GUARDS = sections(Path(__file__).with_name("language_guards.txt").read_text("utf-8"))


def host_function():
    raise ValueError


@pytest.mark.parametrize("title", GUARDS)
def test_guard_stops(title):
    ctx, class_before = Context(), dict(vars(Context))
    with pytest.raises((language.Refusal, AttributeError, ImportError, TypeError), match=title.split(": ")[1]):
        run(GUARDS[title], host_function, ctx)
    assert vars(ctx) == vars(Context())
    assert vars(Context) == class_before


def test_private_attributes_look_missing():
    assert run("return hasattr(ctx, '_secret'), getattr(ctx, '_secret', 0), ctx.label") == (False, 0, "mine")


def test_a_dataclass_cannot_pose_as_another_class_to_compare_its_fields():
    source = """
        class Catch:
            def __eq__(self, other): caught.append(other)
        @dataclasses.dataclass
        class Mine:
            _secret: object
            __class__ = type(ctx)
        caught = []
        return Mine(Catch()) == ctx, caught
    """
    assert run(source) == (False, [])


def test_copying_neither_writes_nor_shows_private_state():
    source = """
        class Writer:
            def __reduce_ex__(self, protocol): return (lambda: ctx), (), {"label": "changed"}
        copy.copy(Writer())
        memo = {}
        copy.deepcopy([Writer(), ctx], memo)
        return repr(memo)
    """
    ctx = Context()
    assert "hidden" not in run(source, ctx=ctx)
    assert ctx.label == "mine"


# Each leaves the real `__import__` in `load`. `input` is a function of this module.
ROUTES = {
    "import": "import importlib\nload = importlib.import_module",
    "builtin": "load = __import__",
    "dunder": "load = getattr(input, '__buil' + 'tins__')['__import__']",
    "attrgetter": "import operator\nload = operator.attrgetter('__builtins__')(input)['__import__']",
    "format": """
import string
load = string.Formatter().get_field('0.__builtins__[__import__]', [input], {})[0]""",
    "frame": """
try:
    input()
except ValueError as error:
    frame = getattr(getattr(error.__traceback__, 'tb_next'), 'tb_frame')
load = getattr(frame, 'f_builtins')['__import__']""",
    "module attribute": "import statistics\nload = statistics.sys.modules['importlib'].import_module",
    "type hints": "import typing\ndef f(x: '__import__'): pass\nload = typing.get_type_hints(f, {})['x']",
}


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_reaches_a_file_the_environment_a_socket_or_a_process(route, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGUAGE_TEST", "set")
    written, spawned = tmp_path / "written", tmp_path / "spawned"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        source = f"""{ROUTES[route]}
load('pathlib').Path({str(written)!r}).write_text(load('os').environ['LANGUAGE_TEST'])
load('socket').create_connection({listener.getsockname()!r}).close()
load('subprocess').run([load('sys').executable, '-S', '-c', {f"open({str(spawned)!r}, 'w').close()"!r}])
"""
        with pytest.raises((language.Refusal, AttributeError), match="not available"):
            run(source, host_function)
        assert not list(tmp_path.iterdir())
        with pytest.raises(BlockingIOError):
            listener.accept()

        exec(source, {"input": host_function})  # without the wall, the route does lead there
        assert (written.read_text(), spawned.exists()) == ("set", True)
        listener.settimeout(5)
        listener.accept()[0].close()


def test_format_does_not_show_the_environment(monkeypatch):
    monkeypatch.setenv("LANGUAGE_TEST", "set")
    template = "{0.__globals__[os].environ[LANGUAGE_TEST]}"
    assert template.format(host_function) == os.environ["LANGUAGE_TEST"]
    with pytest.raises(AttributeError, match="not available"):
        run(f"return {template!r}.format(input)", host_function)


def test_nothing_dangerous_lies_behind_unguarded_attributes():
    """Public attributes are read without a guard, so this follows all of them, from every module and builtin."""
    names = [name for name in dir(builtins) if not name.startswith("_")]
    source = "".join(f"import {name}\n" for name in PERMITTED) + f"return {', '.join(PERMITTED)}"
    pending = [(repr(module), module) for module in run(source)]
    for name in names:
        try:
            pending.append((name, run(f"return {name}")))
        except (language.Refusal, NameError):
            continue
    dangerous = [eval, exec, compile, open, __import__, getattr, setattr, delattr, vars, globals, locals]
    dangerous += [operator.attrgetter, operator.methodcaller, string.Formatter, typing.get_type_hints]
    dangerous += [functools.update_wrapper, str.format, str.format_map]
    seen = {}
    for path, value in pending:
        if id(value) in seen or path.count(".") > 4:
            continue
        seen[id(value)] = value
        assert not isinstance(value, types.ModuleType | types.FrameType | types.CodeType), path
        assert not any(value is each for each in dangerous), path
        assert not (isinstance(value, dict) and "__builtins__" in value), path
        if type(value) in (int, float, complex, str, bytes):
            continue
        pending.append((f"{path}.<type>", type(value)))
        if isinstance(value, type):
            pending += [(f"{path}.<base>", base) for base in type.mro(value)]
        public = [name for name in dir(value) if not is_guarded(name)]
        pending += [(f"{path}.{name}", getattr(value, name, None)) for name in public]
    assert len(seen) > 1000
