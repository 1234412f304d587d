"""The layout of a node's directory, and the lock that keeps a second daemon out of it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opl.protocol.errors import InvalidInputError, StorageError, UnavailableError

# The directory of each installed node has the name of its unit: `opl`, or `opl@NAME`.
SERVICE_STATE_PATH = Path("/var/lib")

_DIRECTORY_MODE = 0o750
_LOCK_TIMEOUT_SECONDS = 1.0  # a daemon that was just killed takes a moment to release the lock
_LOCK_RETRY_SECONDS = 0.05


def list_service_paths() -> list[Path]:
    """Return the directories of the installer's nodes, with the unnamed node's first."""
    return [*SERVICE_STATE_PATH.glob("opl"), *sorted(SERVICE_STATE_PATH.glob("opl@*"))]


class NodeDirectory:
    """The paths of all of a node's files. The constructor does not access the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.settings_path = self.path / "opl.toml"
        self.membership_path = self.path / "fleet.member"
        self.fleet_log_path = self.path / "fleet.log"
        self.authority_path = self.path / "fleet.key"
        self.key_path = self.path / "node.key"
        # These two exist only until a fleet retires its token of version 1.
        self.token_path = self.path / "fleet.token"
        self.certificate_path = self.path / "node.crt"
        self.enrichment_certificate_path = self.path / "enrichment.crt"
        self.database_path = self.path / "opl.db"
        self.secrets_path = self.path / "secrets.json"
        self.events_path = self.path / "events.db"
        self.fleet_status_path = self.path / "fleet-status.json"
        # A backup that is being checked, and one that has yet to replace the node's files.
        self.restore_draft_path = self.path / "restore.draft"
        self.pending_restore_path = self.path / "restore.pending"
        self.blobs_path = self.path / "blobs"
        self.index_path = self.path / "index"
        self.queue_path = self.path / "queue"
        self.dashboard_key_path = self.path / "dashboard.key"
        self.dashboard_certificate_path = self.path / "dashboard.crt"

    @classmethod
    def open_existing(cls, path: Path) -> "NodeDirectory":
        """Return the node at `path`, or raise if there is none or access is denied."""
        directory = cls(path)
        try:
            directory.settings_path.stat()
        except (FileNotFoundError, NotADirectoryError):
            # This does not suggest `init {path}`, because `path` is often the data directory.
            raise InvalidInputError(
                f"{path} is not a node; name a directory that `opl-cli init` has created"
            ) from None
        except PermissionError:
            raise StorageError(directory.permission_message) from None
        return directory

    @classmethod
    def open_selected(cls, path: Path | None) -> "NodeDirectory":
        """Return the node at `path`, or else at `OPL_NODE`, or else the installed service's.

        Either may be the name of an installed node, unless a node's directory has that name.
        """
        if selection := path or os.environ.get("OPL_NODE"):
            path = Path(selection)
            named_path = SERVICE_STATE_PATH / f"opl@{path}"
            is_name = named_path in list_service_paths() and not os.access(
                path / "opl.toml", os.F_OK
            )
            return cls.open_existing(named_path if is_name else path)
        service_paths = list_service_paths()
        if not service_paths:
            raise InvalidInputError(
                "no node is selected; name its directory with `-n DIR`, or set OPL_NODE"
            )
        names = [cls(service_path).instance_name for service_path in service_paths]
        if names[0] and len(names) > 1:
            raise InvalidInputError(
                f"this board has the nodes {', '.join(names)}; select one with `-n NAME`"
            )
        return cls.open_existing(service_paths[0])

    @property
    def service_name(self) -> str | None:
        """The name of the node's systemd unit, or None if the installer did not create the node."""
        is_installed = self.path.parent == SERVICE_STATE_PATH
        return self.path.name if is_installed and self.path.name.split("@")[0] == "opl" else None

    @property
    def instance_name(self) -> str:
        """The node's value of the installer's `--node`, or "" if it has none."""
        return (self.service_name or "").partition("@")[2]

    @property
    def installer_command(self) -> str:
        node_option = f" --node {self.instance_name}" if self.instance_name else ""
        return f"sudo deploy/install.sh{node_option}"

    @property
    def start_command(self) -> str:
        if self.service_name:
            return f"sudo systemctl start {self.service_name}"
        return f"opld {self.path}"

    @property
    def permission_message(self) -> str:
        message = f"only the owner and group of {self.path} may use the node"
        if self.service_name:
            message += "; use sudo, or `sudo usermod -aG opl $USER` and log in again"
        return message

    def list_previous_directories(self) -> set[Path]:
        """Return the directories that hold the files which restores have replaced."""
        return set(self.path.glob("before-restore-*"))

    def create_directory(self) -> None:
        self.path.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)

    @contextmanager
    def lock_for_daemon(self) -> Iterator[None]:
        """Hold the directory's exclusive lock, or raise if another daemon holds it."""
        with self._open_descriptor(os.O_RDONLY) as descriptor:
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            while True:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise UnavailableError(
                            f"another opld is running the node {self.path}"
                        ) from None
                    time.sleep(_LOCK_RETRY_SECONDS)
            yield

    @contextmanager
    def open_socket_address(self) -> Iterator[str]:
        """Yield an address of `control.sock` that fits the limit of 108 bytes for any `path`."""
        with self._open_descriptor(os.O_PATH) as descriptor:
            yield f"/proc/self/fd/{descriptor}/control.sock"

    @contextmanager
    def _open_descriptor(self, flags: int) -> Iterator[int]:
        descriptor = os.open(self.path, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
