"""Real daemons on loopback, which never outlive the process that started them."""

import ctypes
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from opl.daemon.api_types import Status
from opl.daemon.client import Client
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_creation import create_node
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.certificates import FleetCertificateAuthority
from opl.protocol.errors import UnavailableError
from opl.protocol.identity import FleetIdentity
from opl.protocol.tokens import FleetMode, JoinToken
from opl.trainers.core.model import Model

_PR_SET_PDEATHSIG = 1
_STOP_TIMEOUT_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 0.25
_REQUIRED_SETTLED_POLLS = 4  # consecutive, since one node's change takes time to reach the others
_LOOPBACK_SETTINGS = {"network.interfaces": ["lo"], "network.port": 0}

_prctl = ctypes.CDLL(None).prctl
_reserved_sockets: list[socket.socket] = []


def reserve_port() -> int:
    """Return a loopback port that refuses connections until a server listens on it.

    The port stays bound while this process runs, so that the kernel cannot assign it to an
    outgoing connection before the server starts or restarts.
    """
    reserved_socket = socket.socket()
    _reserved_sockets.append(reserved_socket)
    reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved_socket.bind(("127.0.0.1", 0))
    port: int = reserved_socket.getsockname()[1]
    return port


def set_parent_death_signal() -> None:
    """Make the kernel send SIGTERM to this process when its parent exits."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


class DaemonProcess:
    """The daemon of the node in `directory`, which may be started and stopped repeatedly."""

    def __init__(self, directory: Path) -> None:
        self.directory = NodeDirectory(directory)
        self.log_path = Path(f"{directory}.log")
        self.client = Client(directory)
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, *wrapper: str) -> None:
        """Start the daemon, under the command prefix `wrapper` if one is given."""
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", "opl.daemon.main", str(self.directory.path)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd="/",
                preexec_fn=set_parent_death_signal,
            )

    def send_signal(self, signal_number: int) -> None:
        if self.process:
            self.process.send_signal(signal_number)

    def stop(self, signal_number: int = signal.SIGTERM) -> int | None:
        """Stop the daemon, and return its exit status, or None if it is not started."""
        self.client.close()
        self.send_signal(signal_number)
        process, self.process = self.process, None
        if process is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_SECONDS)
        process.kill()
        return process.wait()

    def get_status(self) -> Status | None:
        """Return the status, or None while the daemon is starting or too busy to respond.

        Raise `UnavailableError` if the daemon has exited without a call to `stop`.
        """
        try:
            return self.client.status()
        except UnavailableError:
            if self.process and (exit_status := self.process.poll()) is not None:
                last_log_line = self.log_path.read_text().strip().rpartition("\n")[2]
                raise UnavailableError(
                    f"the daemon of {self.directory.path.name} exited with status {exit_status}: "
                    f"{last_log_line}"
                ) from None
            return None

    def get_cpu_seconds(self) -> float:
        """Return the CPU time of the daemon and its workers, including those that have exited."""
        assert self.process
        daemon_process = psutil.Process(self.process.pid)
        total_seconds = 0.0
        for process in (daemon_process, *daemon_process.children()):
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total_seconds += times.user + times.system
                total_seconds += times.children_user + times.children_system
        return total_seconds

    def load_served_model(self) -> Model | None:
        """Read the served model from the node's store. Return None if no label is learned."""
        with closing(NodeStore(self.directory, StorageSettings())) as store:
            served_model = store.get_served_model()
            if served_model and served_model.labels:
                return store.load_model(served_model)
            return None


class LoopbackFleet(list[DaemonProcess]):
    """One fleet's daemons, with their directories in `root`. Leaving the context stops them."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self.fleet = FleetIdentity.generate_random()
        self.mode: FleetMode | None = "trusted"
        self._started_fleets: set[FleetIdentity] = set()

    @property
    def token(self) -> str:
        return self._issue_token(self.fleet).token

    def __enter__(self) -> "LoopbackFleet":
        return self

    def __exit__(self, *_: object) -> None:
        # Signalling all of them first lets them shut down in parallel.
        for daemon in self:
            daemon.send_signal(signal.SIGTERM)
        for daemon in self:
            daemon.stop()

    def add_node(
        self, setting_overrides: Mapping[str, Any], fleet: FleetIdentity | None = None
    ) -> DaemonProcess:
        """Create a node, without starting its daemon. `fleet` makes it join another fleet.

        The first node of a fleet holds its key.
        """
        directory = self.root / f"node{len(self) + 1}"
        setting_overrides = {"name": directory.name, **_LOOPBACK_SETTINGS, **setting_overrides}
        fleet = fleet or self.fleet
        issuer = self._issue_token(fleet) if fleet in self._started_fleets else fleet
        create_node(NodeDirectory(directory), setting_overrides, issuer, self.mode)
        self._started_fleets.add(fleet)
        daemon = DaemonProcess(directory)
        self.append(daemon)
        return daemon

    def wait_until_settled(
        self, timeout_seconds: float, on_poll: Callable[[Sequence[Status]], None] = lambda _: None
    ) -> None:
        """Wait until the started daemons all see each other and have nothing left to learn."""
        daemons = [daemon for daemon in self if daemon.process]
        deadline = time.monotonic() + timeout_seconds
        settled_poll_count = 0
        while settled_poll_count < _REQUIRED_SETTLED_POLLS:
            time.sleep(_POLL_INTERVAL_SECONDS)
            statuses = [daemon.get_status() for daemon in daemons]
            on_poll([status for status in statuses if status])
            pending_lines = []
            for daemon, status in zip(daemons, statuses, strict=True):
                if not status:
                    pending_lines.append(f"{daemon.directory.path.name} is not responding")
                elif not status["settled"] or status["peers"] < len(daemons) - 1:
                    pending_lines.append(
                        f"{status['name']} ({status['peers']} peers): {status['activity']}"
                    )
            settled_poll_count = 0 if pending_lines else settled_poll_count + 1
            if pending_lines and time.monotonic() > deadline:
                raise UnavailableError(
                    f"the fleet is still learning after {timeout_seconds:g} s: "
                    + "; ".join(pending_lines)
                )

    def _issue_token(self, fleet: FleetIdentity) -> JoinToken:
        return FleetCertificateAuthority(fleet).issue_token(0, self.mode)
