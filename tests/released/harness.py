"""Runs the released or the current `opl-cli` and `opld`, through released interfaces only."""

import ctypes
import io
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tarfile
import time
from collections import deque
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from http.client import HTTPConnection
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import psutil
import tomlkit

from opl.daemon.client import Client, NotRunning

RELEASED_COMMIT = "c9eae50"
REPOSITORY = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name("fixtures")
ARCHIVE_NAME = "files.tar.xz"
# Replaces the generator's temporary directory in the absolute paths that a node stores.
ROOT_PLACEHOLDER = "/FIXTURE_ROOT"
# A node's `hardware.sysfs_root` is a sibling directory, so the host's sensors have no effect.
ISOLATED_SETTINGS = {
    "network.interfaces": ["lo"],
    "network.port": 0,
    "network.mdns": False,
    "network.bluetooth": "off",
    "dashboard.port": 0,
    "engine.threads": 1,
    "hardware.sysfs_root": "../sys",
}

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def load_fixture(name):
    return json.loads((FIXTURES / name).read_text())


def extract_fixtures(root):
    """Extract the released files into `root`, and relocate the paths in their databases."""
    with tarfile.open(FIXTURES / ARCHIVE_NAME) as archive:
        _extract_archive(archive, root)
    replace_stored_paths(root, ROOT_PLACEHOLDER, str(root))
    return root


def replace_stored_paths(root, old_prefix, new_prefix):
    """The state key `initial` holds the absolute `model.source`; nothing else holds a path."""
    for path in root.glob("*/opl.db*"):
        if path.suffix in (".db", ".spare"):
            with closing(sqlite3.connect(path, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = OFF")
                query = "UPDATE state SET value = replace(value, ?, ?) WHERE name = 'initial'"
                database.execute(query, (old_prefix, new_prefix))
                database.execute("VACUUM")


def read_stored_state(node_directory):
    with closing(sqlite3.connect(node_directory / "opl.db")) as database:
        return dict(database.execute("SELECT name, value FROM state"))


def wait_until(get_value, predicate=bool, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not predicate(value := get_value()):
        assert time.monotonic() < deadline, f"timeout of {timeout_seconds} s; last value: {value!r}"
        time.sleep(0.1)
    return value


def count_requests(records, peer_id, step):
    """Return how many requests of the type `step` the peer has answered for the node."""
    return sum(
        timing["count"]
        for timing in records["timings"]
        if (timing["peer"], timing["role"], timing["step"]) == (peer_id, "learner", step)
    )


class Installation:
    """One version of opl. Each command runs in a new process."""

    def __init__(self, project_directory, environment):
        project = tomlkit.parse((project_directory / "pyproject.toml").read_text())
        self.entry_points = project["project"]["scripts"].unwrap()
        self.environment = environment
        self.daemon_preamble = ""  # Python source that runs before `opld`

    def build_command(self, script, *arguments, preamble=""):
        module, function = self.entry_points[script].split(":")
        source = f"{preamble}\nfrom {module} import {function}\n{function}()"
        return [sys.executable, "-c", source, *map(str, arguments)]

    def run_python(self, source, *arguments):
        return self._run_process([sys.executable, "-c", source, *map(str, arguments)])

    def run_cli(self, *arguments):
        return self._run_process(self.build_command("opl-cli", *arguments))

    def run_cli_json(self, *arguments):
        return json.loads(self.run_cli(*arguments, "--json"))

    def _run_process(self, command):
        environment = os.environ | self.environment
        result = subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True)
        assert result.returncode == 0, f"{command[3:]} exited {result.returncode}: {result.stderr}"
        return result.stdout


class CurrentInstallation(Installation):
    """The code under test. Commands run in this process, which saves their import time."""

    def __init__(self):
        super().__init__(REPOSITORY, {})

    def run_cli(self, *arguments):
        command, output = ["opl-cli", *map(str, arguments)], io.StringIO()
        with patch.object(sys, "argv", command), patch.dict(os.environ), redirect_stdout(output):
            try:
                resolve_name(self.entry_points["opl-cli"])()
            except SystemExit as error:
                assert not error.code, f"{command} exited with {error.code!r}: {output.getvalue()}"
        return output.getvalue()


def is_commit_available(commit):
    try:
        return _run_git("cat-file", "-e", f"{commit}^{{commit}}") == b""
    except (FileNotFoundError, subprocess.CalledProcessError):
        return False


def install_release(commit, directory):
    """Export `commit` as the package `directory/opl`, which takes precedence over the current."""
    content = _run_git("archive", "--prefix=opl/", commit)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        _extract_archive(archive, directory)
    # The release needs this constant of Linux, which some builds of Python lack.
    (directory / "opl/__init__.py").write_text("import socket\nsocket.TCP_NOTSENT_LOWAT = 25\n")
    environment = {"PYTHONPATH": str(directory), "PYTHONDONTWRITEBYTECODE": ""}
    release = Installation(directory / "opl", environment)
    origin = release.run_python("import opl.daemon; print(opl.daemon.__file__)").strip()
    assert Path(origin).is_relative_to(directory), f"imported {origin}, expected {directory}"
    return release


class Node:
    """A node directory, and its daemon while that runs."""

    def __init__(self, installation, directory):
        self.installation = installation
        self.directory = directory
        self.client = Client(directory)
        self._log_path = directory.with_suffix(".log")
        self._process = None

    @classmethod
    def create(cls, installation, directory, settings, token=None):
        installation.run_cli("init", directory, *(["--join", token] if token else []))
        node = cls(installation, directory)
        node.edit_settings({"name": directory.name, **ISOLATED_SETTINGS, **settings})
        return node

    def run_cli(self, *arguments):
        return self.installation.run_cli("-n", self.directory, *arguments)

    def run_cli_json(self, *arguments):
        return json.loads(self.run_cli(*arguments, "--json"))

    def edit_settings(self, changes):
        """Edit `opl.toml`, where paths stay relative. A value of None removes the key."""
        path, temporary_path = self.directory / "opl.toml", self.directory / "opl.toml.new"
        document = tomlkit.parse(path.read_text())
        for key, value in changes.items():
            table_name, _, name = key.rpartition(".")
            table = document.setdefault(table_name, {}) if table_name else document
            if value is None:
                table.pop(name, None)
            else:
                table[name] = value
        temporary_path.write_text(tomlkit.dumps(document))
        temporary_path.replace(path)
        if self._process:
            self.client.reload()

    def start(self):
        preamble = self.installation.daemon_preamble
        command = self.installation.build_command("opld", self.directory, preamble=preamble)
        self._process = _spawn_process(command, self._log_path, self.installation.environment)
        wait_until(self.get_status)
        return self

    def stop(self):
        self.client.close()
        process, self._process = self._process, None
        if process:
            process.terminate()
            try:
                process.wait(30)
            finally:
                _kill_process_tree(process)
            log = self._log_path.read_text()
            assert "Traceback" not in log, log

    def get_status(self):
        """Return None while the daemon starts."""
        assert self._process.poll() is None, f"opld exited: {self._log_path.read_text()}"
        with suppress(NotRunning):
            return self.client.status()
        return None

    def get_address(self):
        return f"127.0.0.1:{wait_until(lambda: self.get_status()['port'])}"

    def connect_to(self, *peers):
        self.edit_settings({"network.peers": [peer.get_address() for peer in peers]})

    def wait_until_settled(self, peer_count=0):
        """Return the status once it has stayed settled for longer than a peer's update takes."""
        statuses = deque([None], maxlen=8)

        def poll_statuses():
            statuses.append(self.get_status())
            return statuses

        def is_settled(status):
            return status and status["settled"] and status["peers"] >= peer_count

        return wait_until(poll_statuses, lambda recent: all(map(is_settled, recent)))[-1]

    def get_history(self):
        return self.run_cli_json("history", "--last", 5000)

    def get_openapi_document(self):
        with ExitStack() as stack:
            # The path through the descriptor fits the 108 bytes of a Unix socket address.
            descriptor = os.open(self.directory, os.O_PATH)
            stack.callback(os.close, descriptor)
            connection = stack.enter_context(closing(HTTPConnection("localhost")))
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(f"/proc/self/fd/{descriptor}/control.sock")
            connection.request("GET", "/v1/openapi.json")
            return json.load(connection.getresponse())


class Workspace(ExitStack):
    """A directory of nodes. On exit it stops their daemons and releases the reserved ports."""

    def __init__(self, installation, root):
        super().__init__()
        self.installation = installation
        self.root = root

    def open_node(self, name, installation=None):
        node = Node(installation or self.installation, self.root / name)
        self.callback(node.stop)
        return node

    def create_node(self, name, settings, token=None, installation=None):
        node = Node.create(installation or self.installation, self.root / name, settings, token)
        self.callback(node.stop)
        return node

    def reserve_address(self):
        """Return a loopback address that stays bound, so that only a server can take its port."""
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{reservation.getsockname()[1]}"


@contextmanager
def run_superlink(workspace):
    """Yield a SuperLink's address, and a function that runs an app on it and returns the log."""
    home, certificates = workspace.root / "flower_home", workspace.root / "certificates"
    address = workspace.reserve_address()
    host, port = address.split(":")
    home.mkdir()
    connection = {"address": address, "root-certificates": str(certificates / "ca.crt")}
    (home / "config.toml").write_text(
        tomlkit.dumps({"superlink": {"default": "test", "test": connection}})
    )
    environment = workspace.installation.environment | {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [
        *("flower-superlink", f"--host={host}", f"--port={port}"),
        f"--ssl-ca-certfile={certificates / 'ca.crt'}",
        f"--ssl-certfile={certificates / 'superlink.crt'}",
        f"--ssl-keyfile={certificates / 'superlink.key'}",
        "--disable-runtime-dependency-installation",
    ]
    log_path = home / "superlink.log"
    process = _spawn_process(command, log_path, environment)

    def is_listening():
        assert process.poll() is None, f"the SuperLink exited: {log_path.read_text()}"
        with suppress(OSError), socket.create_connection((host, port)):
            return True
        return False

    def run_app(app_directory, run_config):
        pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in run_config.items())
        return subprocess.run(
            ["flwr", "run", app_directory, "--stream", f"--run-config={pairs}"],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        ).stdout

    try:
        wait_until(is_listening)
        yield address, run_app
    finally:
        _kill_process_tree(process)


def _run_git(*arguments):
    command = ["git", "-c", f"safe.directory={REPOSITORY}", "-C", REPOSITORY, *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout


def _extract_archive(archive, directory):
    # Python before 3.10.12 and 3.11.4 has no extraction filters, and ignores the attribute.
    archive.extraction_filter = getattr(tarfile, "data_filter", None)
    archive.extractall(directory)


def _spawn_process(command, log_path, environment):
    with log_path.open("ab") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=log_path.parent,
            env=os.environ | environment,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )


def _kill_process_tree(process):
    if process.poll() is None:
        for member in (process, *psutil.Process(process.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
