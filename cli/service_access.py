"""Gives an installed node's sandbox what a source needs, by running the installer as root.

The service can write its own settings, so they never grant anything: root names each device class.
For a node that is not installed, these functions do nothing.
"""

import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError

INSTALLER_PATH = Path("/opt/opl/current/source/deploy/install.sh")


@contextmanager
def grant_service_access(
    directory: NodeDirectory,
    *,
    devices: Collection[str] = (),
    paths: Collection[str | Path] = (),
    needs_media: bool = False,
) -> Iterator[None]:
    """Let the service use the device classes in `devices`, read `paths` and decode media.

    The block must add the source to the settings. If it fails, `devices` are revoked again.
    """
    options = [f"--allow={resource}" for resource in (*devices, *paths)]
    if needs_media and not find_spec("av"):
        options.append("--media")
    if options:
        _run_installer(directory, options)
        invalidate_caches()
    try:
        yield
    except BaseException:
        if devices:
            with suppress(OplError):
                revoke_unused_access(directory)
        raise


def revoke_unused_access(directory: NodeDirectory) -> None:
    """Revoke the device classes that none of the node's sources needs."""
    _run_installer(directory, [])


def _run_installer(directory: NodeDirectory, options: list[str]) -> None:
    if not directory.service_name or not INSTALLER_PATH.exists():
        return
    if os.geteuid():
        raise InvalidInputError(
            f"this source changes the sandbox of {directory.service_name}.service; use sudo"
        )
    command = [str(INSTALLER_PATH), f"--node={directory.instance_name}", *options]
    if exit_status := subprocess.run(command, stdout=sys.stderr).returncode:
        raise UnavailableError(
            f"the installer exited with status {exit_status}; correct the error above"
        )
