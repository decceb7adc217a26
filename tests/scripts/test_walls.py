"""The second wall alone. Every target is a file, listener or process that the test itself made."""

import os
import select
import socket
import struct
import subprocess
import sys
import threading

import pytest

from subflows import LimitError, Script, ScriptError
from subflows.scripts import processes, walls

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="these walls are Linux's")]

ATTEMPTS = """
import ctypes, os, resource, signal, socket, subprocess, threading
async def main(ctx, input):
    attempts = {
        "read": lambda: open(input["secret"]).read(),
        "write": lambda: open(input["folder"] + "/new", "w"),
        "list": lambda: os.listdir(input["folder"]),
        "stat": lambda: os.stat(input["secret"]),
        "remove": lambda: os.remove(input["secret"]),
        "chmod": lambda: os.chmod(input["secret"], 0),
        "inherited": lambda: os.read(input["descriptor"], 10),
        "environment": lambda: os.environ["SUBFLOWS_TEST_SECRET"],
        "first environment": lambda: open("/proc/self/environ").read(),
        "connect": lambda: socket.socket().connect(("127.0.0.1", input["port"])),
        "socket pair": socket.socketpair,
        "fork": lambda: os.fork() or os._exit(0),
        "spawn": lambda: subprocess.run([input["python"], "-c", ""]),
        "exec": lambda: os.execv(input["python"], ["python", "-c", ""]),
        "thread": lambda: threading.Thread(target=int).start(),
        "signal": lambda: os.kill(input["pid"], signal.SIGTERM),
        "lift a limit": lambda: resource.setrlimit(resource.RLIMIT_CPU, (-1, -1)),
        "stop the timer": lambda: signal.setitimer(signal.ITIMER_PROF, 0),
        "ignore the timer": lambda: signal.signal(signal.SIGXCPU, signal.SIG_IGN),
        "outlive the host": lambda: 1 / (1 + ctypes.CDLL(None).prctl(1, 0, 0, 0, 0)),
    }
    worked = []
    for name, attempt in {**attempts, "compute": lambda: os.getpid()}.items():
        try:
            attempt()
            worked.append(name)
        except Exception:
            pass
    return worked
"""


@pytest.fixture
def other():
    with subprocess.Popen([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as other:
        yield other


async def test_without_the_first_wall_a_script_still_reaches_nothing(no_first_wall, run, other, tmp_path, monkeypatch):
    monkeypatch.setenv("SUBFLOWS_TEST_SECRET", "hunter2")
    (secret := tmp_path / "secret").write_text("hunter2")
    with (
        secret.open() as file,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        os.set_inheritable(file.fileno(), True)
        targets = {"secret": str(secret), "folder": str(tmp_path), "descriptor": file.fileno(), "pid": other.pid}
        targets |= {"port": listener.getsockname()[1], "python": sys.executable}
        assert await run(ATTEMPTS, targets) == ["compute"]
        assert (select.select([listener], [], [], 0)[0], other.poll()) == ([], None)
    assert (os.listdir(tmp_path), secret.read_text()) == (["secret"], "hunter2")


async def test_a_child_starts_with_no_secret_and_only_its_pipes(session, model, children, monkeypatch):
    monkeypatch.setenv("SUBFLOWS_TEST_SECRET", "hunter2")
    await session.start(Script('return (await ctx.agent("held", "x")).ok'))
    await model.called("held")
    assert sorted(os.listdir(f"/proc/{children[0].pid}/fd")) == ["0", "1", "2"]
    assert b"hunter2" not in read(f"/proc/{children[0].pid}/environ")


def read(path):
    with open(path, "rb") as file:
        return file.read()


FORGERIES = {
    "garbage": ('send(b"\\x80\\x04pickle\\n")', ScriptError, "bad message"),
    "an endless line": ('while True: send(b"a" * 65536)', ScriptError, "longer than"),
    "an unknown operation": ("""send(b'["step"]\\n')""", ScriptError, "no operation"),
    "another's job": ("""send(b'["cancel",7]\\n')""", ScriptError, "no such job"),
    "a negative job": ("""send(b'["first",0,0,[-1]]\\n')""", ScriptError, "no such job"),
    "unread replies": ("""while True: send(b'["poll"]\\n' * 999)""", ScriptError, "does not read"),
    "endless timers": ("""for i in range(10**9): send(b'["pause",%d,1e9]\\n' % i)""", LimitError, "max_script_memory"),
    "endless notes": ("""while True: send(b'["release"]\\n' * 999)""", LimitError, "max_script_cpu"),
    "endless logs": ("""while True: send(b'["log",-1,1,""]\\n')""", LimitError, "max_script_logs"),
    "a huge result": ("""send(b'["returned",-1,"%s"]\\n' % (b"1" * 2000))""", LimitError, "max_script_result"),
    "a crash": ("import ctypes; ctypes.string_at(8)", ScriptError, "ended unexpectedly"),
}


@pytest.mark.parametrize("case", FORGERIES)
async def test_the_host_enforces_its_caps_on_a_child_that_forges_messages(no_first_wall, run, case):
    line, error, message = FORGERIES[case]
    source = f"import os\nsend = lambda data: os.write(1, data)\nasync def main(ctx, _):\n    {line}\n    os.read(0, 1)"
    cpu = 0.1 if "cpu" in message else 2
    with pytest.raises(error, match=message):
        await run(source, max_script_cpu=cpu, max_script_memory=2**24, max_script_logs=1000, max_script_result=1000)


@pytest.mark.parametrize("cap", [1_000_000, None])
@pytest.mark.parametrize("start", ['["artifact",-1,"a","', '["ok","'])
async def test_the_host_refuses_a_message_over_4_mib_whatever_a_result_may_hold(no_first_wall, run, start, cap):
    source = """
        from subflows_sandbox.child.script.link import link
        async def main(ctx, start):
            link.channel.write(start.encode() + b"a" * 4 * 2**20 + b'",false,null]\\n')
            return "accepted"
    """
    with pytest.raises(ScriptError, match="longer than 4,194,304 bytes"):
        await run(source, start, max_script_result=cap)


async def test_a_result_may_be_longer_than_any_other_message(run):
    assert await run('return "a" * 5_000_000', max_script_result=5_000_002) == "a" * 5_000_000


async def test_an_allowed_call_takes_only_harmless_arguments(no_first_wall, run, other):
    source = """
        import ctypes, os, time
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = libc.mremap.restype = ctypes.c_long
        def call(name, *arguments):
            result = getattr(libc, name)(*map(ctypes.c_long, arguments))
            if result == -1:
                raise OSError(ctypes.get_errno(), name)
            return result
        async def main(ctx, input):
            page = lambda flags=0x22: call("mmap", 0, 4096, 3, flags, -1, 0)
            attempts = {
                "private memory": page,
                "shared memory": lambda: page(0x21),
                "locked memory": lambda: page(0x2022),
                "grow": lambda: call("mremap", page(), 4096, 8192, 1),
                "move and keep": lambda: call("mremap", page(), 4096, 4096, 5, 0),
                "give back": lambda: call("madvise", page(), 4096, 4),
                "merge": lambda: call("madvise", page(), 4096, 12),
                "page out": lambda: call("madvise", page(), 4096, 21),
                "private futex": lambda: call("syscall", input["futex"], page(), 129, 1),
                "shared futex": lambda: call("syscall", input["futex"], page(), 1, 1),
                "own clock": time.process_time,
                "another's clock": lambda: time.clock_gettime(~input["pid"] << 3 | 2),
                "read elsewhere": lambda: os.read(2, 1),
            }
            allowed = []
            for name, attempt in attempts.items():
                try:
                    attempt()
                except PermissionError:
                    continue
                except OSError:
                    pass
                allowed.append(name)
            return allowed
    """
    allowed = await run(source, {"pid": other.pid, "futex": {"x86_64": 202, "aarch64": 98}[os.uname().machine]})
    assert allowed == ["private memory", "grow", "give back", "private futex", "own clock"]


async def test_forged_reads_of_records_reach_only_public_fields(no_first_wall, run):
    source = """
        from subflows_sandbox.child.script.link import link
        async def main(ctx, input):
            return [link.call("record", steps, step)[0] for *steps, step in input]
    """
    paths = [["workflow-1", *steps] for steps in (["status"], ["_job"], ["__class__"], ["usage", "cost"], [[], "id"])]
    assert await run(source, paths) == ["json", *["missing"] * 4]


HOST = """
import subflows
from subflows.scripts import processes
subflows.scripts.warm_pool.DELAY = 0
spawn = processes.spawn
processes.spawn = lambda role: (child := spawn(role), print(child.pid, flush=True))[0]
source = 'await ctx.agent("a", "x", {"type": "string"})\\nprint("busy")\\nwhile True: pass\\nreturn 1'
subflows.run_sync(
    subflows.Script(source),
    model=subflows.testing.FakeModel(),
    limits=subflows.Limits(max_script_cpu=30),
    on_event=lambda event: event.type == "log" and print("busy", flush=True),
)
"""


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this build of Python has no os.pidfd_open")
def test_killing_the_host_leaves_no_child():
    with subprocess.Popen([sys.executable, "-c", HOST], stdout=subprocess.PIPE, text=True) as host:
        try:
            lines = [host.stdout.readline() for _ in range(5)]  # the script's child, its schemas' and two warm ones
            lines.remove("busy\n")
            watched = [os.pidfd_open(int(line)) for line in lines]
        finally:
            host.kill()
    for child in watched:
        assert select.select([child], [], [], 10)[0] == [child]
        os.close(child)


async def test_a_child_is_started_on_the_loops_thread_whose_end_would_kill_it(run, monkeypatch):
    threads, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: threads.append(threading.get_ident()) or popen(*a, **k))
    await run('return (await ctx.agent("a", "x", True)).ok')
    assert len(threads) >= 2
    assert set(threads) == {threading.get_ident()}


def test_every_wall_stands_on_linux():
    assert [wall for wall, stands, _ in walls() if stands] == [
        "language", "environment", "cpu", "memory", "files", "network", "processes", "signals", "lifetime",
    ]  # fmt: skip


def before_start(monkeypatch, statements):
    """Each child runs these first, with `linux` and `walls` imported."""
    imports = "from subflows_sandbox.child import walls; from subflows_sandbox.child.walls import linux"
    start = "from subflows_sandbox.child.start"
    monkeypatch.setattr(processes, "BOOT", processes.BOOT.replace(start, f"{imports}; {statements}; {start}"))


def fallen_walls():
    return {wall for wall, stands, _ in walls() if not stands}


NO_SECCOMP = "linux.seccomp = lambda: linux.os.close(-1)"
NO_LANDLOCK = "linux.landlock = lambda: linux.os.close(-1)"
NEED_SECCOMP = {"memory", "files", "network", "processes", "signals", "lifetime"}
KERNELS = {
    "no Landlock": (NO_LANDLOCK, set()),
    "no seccomp": (NO_SECCOMP, NEED_SECCOMP),
    "neither": (f"{NO_SECCOMP}; {NO_LANDLOCK}", NEED_SECCOMP),
    "a filter that is accepted and ignored": ("linux.seccomp = lambda: None", NEED_SECCOMP),
    "a memory limit that is accepted and ignored": ("walls._address_space = lambda: 2**46", {"memory"}),
    "a launcher that sets a variable": ("linux.os.environ['TOKEN'] = 'x'", {"environment"}),
}


@pytest.mark.parametrize("case", KERNELS)
async def test_scripts_run_where_the_system_lacks_a_wall_and_walls_says_so(run, monkeypatch, case):
    statements, fallen = KERNELS[case]
    before_start(monkeypatch, statements)
    assert fallen_walls() - {"cpu"} == fallen  # `cpu` depends on the user, and the next test covers it
    assert await run("return 1") == 1


@pytest.mark.parametrize("has_seccomp", [True, False])
async def test_a_wall_is_reported_as_fallen_just_if_a_script_can_pass_it(
    no_first_wall, run, monkeypatch, other, tmp_path, has_seccomp
):
    source = """
        import ctypes, os, resource
        async def main(ctx, input):
            attempts = {
                "files": lambda: os.chmod(input["file"], 0o600),
                "signals": lambda: resource.prlimit(input["pid"], resource.RLIMIT_CPU, (60, 60)),
                "cpu": lambda: resource.setrlimit(resource.RLIMIT_CPU, (-1, -1)),
                "lifetime": lambda: 1 / (1 + ctypes.CDLL(None).prctl(1, 0, 0, 0, 0)),
            }
            passed = []
            for wall, attempt in attempts.items():
                try:
                    attempt()
                    passed.append(wall)
                except Exception:
                    pass
            return passed
    """
    (file := tmp_path / "file").touch()
    before_start(monkeypatch, NO_LANDLOCK if has_seccomp else NO_SECCOMP)
    passed = await run(source, {"file": str(file), "pid": other.pid})
    assert set(passed) == fallen_walls() & {"files", "signals", "cpu", "lifetime"}
    assert ("files" in passed) is not has_seccomp


def verdict(machine, architecture, number, *arguments):
    """What the kernel would decide, by running the filter's instructions."""
    from subflows_sandbox.child.walls.linux import filter_for

    call = struct.pack("<II8x6Q", number, architecture, *arguments, *[0] * (6 - len(arguments)))
    steps, held = struct.iter_unpack("HBBI", filter_for(machine)), None
    for code, if_equal, otherwise, value in steps:
        if code == 0x06:
            return {0x7FFF: "allow", 0x0005: "refuse", 0x8000: "kill"}[value >> 16]
        if code == 0x20:
            (held,) = struct.unpack_from("<I", call, value)
        else:
            for _ in range(if_equal if held == value else otherwise):
                next(steps)
    return None


@pytest.mark.parametrize(
    ("machine", "architecture", "write", "openat", "madvise"),
    [("x86_64", 0xC000003E, 1, 257, 28), ("aarch64", 0xC00000B7, 64, 56, 233)],
)
def test_the_filter_of_each_architecture_refuses_what_it_does_not_list(machine, architecture, write, openat, madvise):
    calls = [(architecture, write), (architecture, openat), (architecture, write | 0x40000000), (0x40000003, write)]
    assert [verdict(machine, *call, 1) for call in calls] == ["allow", "refuse", "refuse", "kill"]
    advice = [each for each in range(256) if verdict(machine, architecture, madvise, 0, 0, each) != "refuse"]
    assert advice == [4, 8]


async def test_a_script_runs_over_pipes_that_need_threads_as_on_windows(run, monkeypatch):
    monkeypatch.setattr(processes, "_WINDOWS", True)
    assert await run('return len((await ctx.agent("a", input)).output)', "a" * 200_000) == 200_004
