"""A stand-in for a container engine, which the real Docker SDK talks to over a Unix socket.

It isolates nothing. It notes what it is asked for, and runs a container's command as a process.
"""

import contextlib
import http.server
import json
import re
import socketserver
import subprocess
import sys
import tempfile
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        path = re.sub(r"^/v[\d.]+", "", self.path)
        status, answer = self.server.respond(self.command, path, json.loads(body or "null"))
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class Engine(socketserver.UnixStreamServer):
    def __init__(self, folder):
        super().__init__(f"{folder}/engine", _Handler)
        self.url = f"unix://{folder}/engine"
        self._folder = folder
        self.pulled, self.created, self.processes, self.removed = [], [], [], []

    def respond(self, method, path, body):
        if path == "/version":
            return 200, {"ApiVersion": "1.44"}
        if path.startswith("/images/create"):
            if "missing" in path:
                return 404, {"message": "pull access denied"}
            self.pulled.append(path)
        elif path.startswith("/containers/create"):
            if not self.pulled or "missing" in body["Image"]:
                return 404, {"message": "No such image"}
            self.created.append(body)
        elif path.endswith("/start"):
            self._start(self.created[-1])
        elif method == "DELETE":
            self.removed.append(path)
        return 200, {"Id": "one", "Config": {}}

    def _start(self, container):
        mounts = {one["Target"]: one["Source"] for one in container["HostConfig"]["Mounts"]}
        words = [mounts.get(word, word) for word in container["Entrypoint"] + container["Cmd"]]
        env = dict(entry.split("=", 1) for entry in container["Env"]) | {"PATH": "/usr/bin:/bin"}
        folder = tempfile.mkdtemp(dir=self._folder)
        self.processes.append(subprocess.Popen([sys.executable, *words[1:]], env=env, cwd=folder))


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory() as folder, Engine(folder) as engine:
        threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield engine
        finally:
            engine.shutdown()
            for process in engine.processes:
                process.kill()
                process.wait()
