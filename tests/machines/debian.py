"""Debian root file systems, built with mmdebstrap because no image registry may be reachable.

They are cached in build/machines. DEBIAN_MIRROR and SSL_CERT_FILE are read from the environment.
"""

import fcntl
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
BUILD_DIRECTORY = CHECKOUT / "build/machines"
BASE_IMAGE = "opl-test-base"

_DEFAULT_MIRROR = "http://deb.debian.org/debian"
_CA_BUNDLE_PATH = "etc/ssl/certs/ca-certificates.crt"
# What Debian's own slim images omit.
_EXCLUDED_PATTERNS = (
    *(f"usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
    *(f"var/{name}/*" for name in ("cache/apt", "lib/apt/lists")),
)


def run_command(*command, **options):
    """Run `command`, assert that it succeeds, and return its standard output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def build_minimal_root():
    """Return the root directory of Debian bookworm with Python."""
    root = BUILD_DIRECTORY / "debian"
    with _stage_directory(root) as staging_root:
        if staging_root:
            options = ("--variant=apt", "--include=passwd,python3,python3-venv,ca-certificates")
            options += ("--hook-dir=/usr/share/mmdebstrap/hooks/merged-usr",)  # or it needs Perl
            mirror = os.environ.get("DEBIAN_MIRROR", _DEFAULT_MIRROR)
            run_command("mmdebstrap", "--mode=root", *options, "bookworm", staging_root, mirror)
            _trust_ca_bundle(staging_root)
    return root


def _trust_ca_bundle(root):
    if ca_bundle_path := os.environ.get("SSL_CERT_FILE"):
        shutil.copyfile(ca_bundle_path, root / _CA_BUNDLE_PATH)
    (root / "etc/pip.conf").write_text(f"[global]\ncert = /{_CA_BUNDLE_PATH}\n")


def build_base_image():
    """Return the name of an image that replaces the Dockerfile's default, python:slim."""
    if not run_command("docker", "images", "--quiet", BASE_IMAGE):
        exclude_options = [f"--exclude=./{pattern}" for pattern in _EXCLUDED_PATTERNS]
        command = ["tar", "-C", build_minimal_root(), *exclude_options, "-c", "."]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as tar_process:
            run_command("docker", "import", "-", BASE_IMAGE, stdin=tar_process.stdout)
    return BASE_IMAGE


def build_bootable_root():
    """Return a root like a new board's. The packages that the installer adds are only cached."""
    root = BUILD_DIRECTORY / "bootable"
    with _stage_directory(root) as staging_root:
        if staging_root:
            run_command("cp", "-a", build_minimal_root(), staging_root)
            chroot = ("chroot", staging_root)
            apt = [*chroot, "apt-get", "-qq", "--no-install-recommends"]
            # Syncing each file to disk would take most of the time.
            apt += ["-o", "Dpkg::Options::=--force-unsafe-io"]
            run_command(*apt, "update")
            run_command(*apt, "install", "systemd", "dbus", "procps", "sudo")
            run_command(*apt, "purge", "python3-venv", "python3.11-venv")
            run_command(
                *apt, "install", "--download-only", "python3-venv", "acl", "libasound2-data"
            )
            run_command(*chroot, "useradd", "--create-home", "--key=HOME_MODE=0700", "pi")
            sudoers_text = "Defaults !fqdn\npi ALL=(ALL) NOPASSWD: ALL\n"
            (staging_root / "etc/sudoers.d/pi").write_text(sudoers_text)
    return root


@contextmanager
def _stage_directory(directory):
    """Yield a temporary path, which is renamed to `directory` only if the block succeeds.

    Yield None if `directory` exists. A lock makes concurrent tests build it only once.
    """
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if directory.exists():
            yield None
            return
        staging_directory = directory.with_suffix(".draft")
        shutil.rmtree(staging_directory, ignore_errors=True)
        yield staging_directory
        staging_directory.rename(directory)
