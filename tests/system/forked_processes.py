"""Real processes of opl's programs that start quickly, as children of the fork server."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from opl.lab.daemons import DaemonProcess, LoopbackFleet

_request_lock = threading.Lock()


@cache
def _get_fork_server():
    command = [sys.executable, "-m", "tests.system.fork_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)
    atexit.register(process.communicate)
    return process


def _send_request(*request):
    with _request_lock:
        print(json.dumps(request, default=str), file=_get_fork_server().stdin, flush=True)
        return json.loads(_get_fork_server().stdout.readline())


class ForkedProcess:
    """As much of `Popen` as a `DaemonProcess` uses. `stream_paths` are three existing files."""

    def __init__(self, module, arguments, stream_paths, cwd):
        self.args, self.returncode = [module, *map(str, arguments)], None
        self.pid = _send_request(
            "start", module, self.args[1:], stream_paths, cwd, dict(os.environ)
        )

    def poll(self):
        if self.returncode is None:
            self.returncode = _send_request("poll", self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_forked(module, arguments, timeout, input="", cwd="."):  # noqa: A002 - as in subprocess
    """Like `subprocess.run`, with the output captured as text."""
    with TemporaryDirectory() as directory:
        stream_paths = [Path(directory, name) for name in ("in", "out", "errors")]
        for path, text in zip(stream_paths, (input, "", ""), strict=True):
            path.write_text(text)
        process = ForkedProcess(module, arguments, stream_paths, Path(cwd).resolve())
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(
            process.args, status, *map(Path.read_text, stream_paths[1:])
        )


class _ForkedDaemon(DaemonProcess):
    """A daemon that is forked, unless it has to run under a wrapper command."""

    main_module = "opl.daemon.main"

    def start(self, *wrapper):
        if wrapper:
            super().start(*wrapper)
        else:
            self.log_path.touch()
            stream_paths = os.devnull, self.log_path, self.log_path
            self.process = ForkedProcess(self.main_module, [self.directory.path], stream_paths, "/")


class ForkedDaemons(LoopbackFleet):
    """The fleet of a test."""

    def add_node(self, setting_overrides, fleet=None):
        self[-1] = _ForkedDaemon(super().add_node(setting_overrides, fleet).directory.path)
        return self[-1]
