"""Running `haar label` as a process, and calling its HTTP interface."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

TIMEOUT = 240  # seconds; the first training on a machine compiles its kernels


def wait_until(get_value):
    """Return the first true result of `get_value`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := get_value()):
        assert time.monotonic() < deadline, "the condition did not become true before the timeout"
        time.sleep(0.05)
    return value


def make_box(x=10, y=10, w=30, h=30, label="ring", **fields):
    return {"x": x, "y": y, "w": w, "h": h, "angle": 0, "label": label, "is_ignored": False} | fields


class ServerProcess:
    def __init__(self, directory, *arguments):
        command_line = [sys.executable, "-m", "haarcli", "label", "--no-browser", *map(str, arguments)]
        self.process = subprocess.Popen(
            command_line,
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # Background jobs ignore SIGINT, and a child inherits that.
            preexec_fn=None if os.name == "nt" else lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()

    def request_json(self, path, body=None):
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}api/{path}", content, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def kill_process(self):
        with self.process:
            self.process.kill()
