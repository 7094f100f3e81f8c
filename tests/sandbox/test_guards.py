"""What a local sandbox cannot see or use up. Each test sets up what it then tries to reach."""

import asyncio
import http.server
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.sandbox import boxes


@pytest.fixture(autouse=True)
def needs_sandbox():
    boxes.require()


def python(source):
    return ["python3", "-I", "-S", "-c", source]


def test_it_sees_no_file_variable_or_process_of_the_worker(tmp_path, monkeypatch):
    tools = tmp_path / "tools"
    for name in ("outside", "tools", "tools/run", "tools/home", "tools/project"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "note").write_text(f"in {name}\n")
    monkeypatch.setenv("HOME", str(tools / "home"))
    monkeypatch.setenv("SOME_TOKEN", "canary")
    monkeypatch.chdir(tools / "project")

    async def use(box):
        assert (await box.run(f"grep -rh '^in ' {tmp_path}")).output == "in tools\n"
        assert "canary" not in (await box.run("env; cat /proc/*/environ")).output
        assert (await box.run("echo /proc/[0-9]*")).output.count("/proc/") == 2
        await box.run(f"ln -s {tmp_path}/outside/note link")
        with pytest.raises(OSError):
            await box.read("link")
        with pytest.raises(OSError):
            await box.write("link", "its own")
        async with boxes.sandboxes().open() as other:
            await box.run("touch mine /tmp/mine /dev/shm/mine")
            assert (await other.run("find . /tmp /dev/shm -name mine")).output == ""

    boxes.in_box(use, run_dir=tools / "run", sandbox_paths=[str(tools)])
    assert (tmp_path / "outside/note").read_text() == "in outside\n"


def test_only_its_own_folders_are_writable(tmp_path):
    tmp_path.chmod(0o777)
    folders = ["/", "/usr", "/etc", "/dev", f"{sys.prefix}/lib", tmp_path, ".", "/tmp", "/dev/shm"]
    ask = f"import os; print(*(os.statvfs(f).f_flag & 1 for f in {list(map(str, folders))}))"
    read_only, write, identity = boxes.results(
        python(ask),
        f"touch {tmp_path}/new",
        "id -u; grep -E 'CapEff|NoNewPrivs' /proc/self/status",
        sandbox_paths=[str(tmp_path)],
    )
    assert read_only.output == "1 1 1 1 1 1 0 0 0\n"
    assert (write.exit_code, list(tmp_path.iterdir())) == (1, [])
    user = str(os.getuid() or 65534)
    assert identity.output.split() == [user, "CapEff:", "0" * 16, "NoNewPrivs:", "1"]


def test_it_reaches_no_socket_of_the_worker():
    name = f"\0slicerl-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(name)
        abstract.listen()
        (result,) = boxes.results(
            python(f"""
import socket
print(socket.socket().connect_ex({tcp.getsockname()}) != 0)
print(socket.socket(socket.AF_UNIX).connect_ex({name!r}) != 0)
print(socket.if_nameindex()[0][1], len(open("/proc/net/route").readlines()[1:]))
""")
        )
    assert result.output == "True\nTrue\nlo 0\n"


def test_a_way_out_leads_only_to_its_paths():
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            seen.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    def post(path):
        return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi"

    others = ["/b/v1/x", "/a/v1x", "/a/status", "/a/v1/../../b/v1", "/a/v1/%2e%2e/x", "//a/v1/x"]
    requests = [post("/a/v1/x?y=1"), post("/a/v1/first") + post("/b/v1/second"), *map(post, others)]
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        client = f"""
import socket
for request in {requests!r}:
    with socket.create_connection(("localhost", {server.server_port})) as connection:
        connection.sendall(request.encode())
        print(connection.makefile().readline().split()[1])
"""

        async def use(box):
            await box.allow(f"http://127.0.0.1:{server.server_port}/a/v1")
            return await box.run(python(client))

        result = boxes.in_box(use)
        server.shutdown()
    assert result.output.split() == ["200", "200"] + ["403"] * len(others)
    assert seen == [("/a/v1/x?y=1", b"hi"), ("/a/v1/first", b"hi")]


def test_processes_are_limited_for_each_sandbox():
    forks = python("""
import os, signal
for count in range(40):
    try:
        os.fork() or signal.pause()
    except BlockingIOError:
        break
print(count)
""")

    async def use(box):
        first = await box.run(forks)
        async with boxes.sandboxes(sandbox_processes=12).open() as other:
            return first.output, (await other.run(forks)).output

    assert boxes.in_box(use, sandbox_processes=12) == ("10\n", "10\n")


def test_memory_is_limited_for_each_process_and_for_all_together():
    # Shared maps, which no limit of one process counts. It ends as the first of its children does.
    holders = """
import mmap, os, signal
for _ in range({}):
    if not os.fork():
        block = mmap.mmap(-1, 2**27)
        for _ in range({}):
            block.write(b"x" * 2**20)
        signal.pause()
print(os.WTERMSIG(os.wait()[1]))
"""
    one, mapped, several = boxes.results(
        python("bytearray(2**27)"),
        python(holders.format(1, 100)),
        python(holders.format(3, 25)),
        sandbox_memory_mb=64,
    )
    assert "MemoryError" in one.output
    assert (mapped.output, several.output) == ("9\n", "9\n")


def test_disk_is_limited():
    fill = "for n in 1 2 3; do head -c 900000 /dev/zero > {}/$n; done"
    for result in boxes.results(fill.format("."), fill.format("/tmp"), sandbox_disk_mb=2):
        assert (result.exit_code, result.output.count("No space left")) == (1, 1)


def test_no_command_lifts_the_limits_or_harms_the_supervisor():
    attempts = [
        "os.unshare(os.CLONE_NEWUSER)",
        "os.memfd_create('uncounted')",
        "resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))",
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))",
        "os.listdir('/proc/1/fd')",
        "open('/proc/1/mem')",
    ]
    source = f"""
import os, resource, signal, threading
for attempt in {attempts}:
    try:
        eval(attempt)
    except (OSError, ValueError):
        print("refused")
threading.Thread(target=print, args=["thread"]).start()
"""
    signals = "test $PPID = 1 && for name in INT TERM STOP KILL; do kill -$name 1; done"
    tried, signalled, after = boxes.results(python(source), signals, "echo alive")
    assert tried.output.split() == ["refused"] * len(attempts) + ["thread"]
    assert (signalled.exit_code, after.output) == (0, "alive\n")


def test_a_port_inside_can_be_exposed():
    server = """
import os, socket
listener = socket.create_server(("127.0.0.1", 8000))
if not os.fork():
    client, _ = listener.accept()
    client.sendall(client.makefile("rb").read().upper())
"""

    async def use(box):
        await box.run(python(server))
        reader, writer = await asyncio.open_connection("127.0.0.1", await box.expose(8000))
        writer.write(b"hello")
        writer.write_eof()
        answer = await reader.read()
        writer.close()
        return answer

    assert boxes.in_box(use) == b"HELLO"


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without root")
def test_all_of_it_holds_for_a_user_who_is_not_root(tmp_path):
    root = Path(__file__).parents[2]
    # In a mount namespace of its own, that user is shown this Python and this checkout.
    shown = sorted({sys.prefix, sys.base_prefix, str(root)})
    command = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/root"]
    command += ["--perms", "1777", "--tmpfs", "/tmp"]
    for path in shown:
        command += ["--dir", path, "--ro-bind", path, path]
    command += ["--chdir", root, "setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    command += [sys.executable, "-m", "pytest", "--noconftest", "-pno:cacheprovider", "-n0", "-q"]
    command += ["tests/sandbox/test_guards.py", "tests/sandbox/test_box.py"]
    command += ["tests/sandbox/test_code.py", "-k", "not none and not row"]
    env = os.environ | {"HOME": "/tmp", "TMPDIR": "/tmp", "USER": "other", "LOGNAME": "other"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
