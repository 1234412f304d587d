"""Running system commands, and checking and installing the installer's prerequisites."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_MAX_QUOTED_LINES = 10
_DPKG_LOCK_TIMEOUT_SECONDS = 300  # on its first boot, a board often runs upgrades of its own


class InstallerError(Exception):
    """An expected failure. The message names the cause, and the fix where there is one."""


def print_line(text: str) -> None:
    print(text, flush=True)


def run_command(purpose: str, *command: str | Path, **options: Any) -> str:
    """Run `command` and return its standard output. `options` are passed to `subprocess.run`.

    If it fails, raise `InstallerError` with "cannot `purpose`" and the end of its output.
    """
    result = try_command(*command, **options)
    if result.returncode:
        lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
        raise InstallerError("\n  ".join([f"cannot {purpose}:", *lines[-_MAX_QUOTED_LINES:]]))
    return result.stdout


def try_command(*command: str | Path, **options: Any) -> "subprocess.CompletedProcess[str]":
    """Run `command` and capture its output, whatever its exit status."""
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", **options
    )


def check_system() -> None:
    """Check that the installer runs as root, on a system that is running systemd."""
    if user_id := os.geteuid():
        raise InstallerError(f"the installer must run as root, not as user {user_id}; use sudo")
    if not Path("/run/systemd/system").is_dir():
        raise InstallerError(
            "this system is not running systemd; use `make install` and start opld"
        )


def install_prerequisites() -> None:
    """Install the Debian packages that provide `venv` and `setfacl`, if they are missing."""
    packages = []
    if not find_spec("ensurepip"):
        packages.append("python3-venv")
    if not shutil.which("setfacl"):
        packages.append("acl")
    if packages:
        install_packages(*packages)


def install_packages(*packages: str) -> None:
    package_names = " and ".join(packages)
    if not shutil.which("apt-get"):
        raise InstallerError(f"install this system's equivalent of {package_names} first")
    print_line(f"Installing {package_names}…")
    try_command("apt-get", "update")  # one broken source need not prevent the installation
    lock_option = f"DPkg::Lock::Timeout={_DPKG_LOCK_TIMEOUT_SECONDS}"
    apt = ("apt-get", "-o", lock_option, "--yes", "--no-install-recommends")
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    run_command(f"install {package_names}", *apt, "install", *packages, env=environment)
