"""A booted Debian under systemd-nspawn, in the network namespace of one of a test's hosts."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import tomlkit

from tests.machines import debian
from tests.system.driver import wait_until

USER_HOME = "/home/pi"
SHOULD_TEST_FLOWER = bool(os.environ.get("OPL_TEST_FLOWER"))

_COMMAND_TIMEOUT_SECONDS = 1800


class NspawnMachine:
    """A running machine. `root` and `home` are paths through which the host reaches its files."""

    def __init__(self, init_pid):
        self.root = Path(f"/proc/{init_pid}/root")
        self.home = self.root / f".{USER_HOME}"
        self._init_pid = init_pid

    def start_command(self, command, **options):
        """Start the shell command `command` as the user pi, in that user's home directory."""
        nsenter = ("nsenter", "--all", f"--target={self._init_pid}")
        setpriv = ("setpriv", "--reuid=pi", "--regid=pi", "--init-groups", "--reset-env")
        shell = ("sh", "-c", f"cd; {command}")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*nsenter, *setpriv, *shell], text=True, **pipes, **options)

    def run_unchecked(self, command, stdin_text=""):
        with self.start_command(command) as process:
            stdout, stderr = process.communicate(stdin_text, timeout=_COMMAND_TIMEOUT_SECONDS)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def run(self, command, stdin_text=""):
        """Assert that `command` succeeds, and return its stripped standard output."""
        result = self.run_unchecked(command, stdin_text)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def run_expecting_failure(self, command, stdin_text=""):
        """Assert that `command` fails without a traceback, and return its standard error."""
        result = self.run_unchecked(command, stdin_text)
        assert result.returncode != 0, result.stdout
        assert "Traceback" not in result.stderr, result.stderr
        return result.stderr

    def get_unit_property(self, name, unit="opl"):
        return self.run(f"systemctl show {unit} --value --property {name}")

    def list_command_lines(self):
        """Return the command lines of all of the machine's processes, as one string."""
        processes = psutil.Process(self._init_pid).children(recursive=True)
        return str([process.as_dict(["cmdline"]) for process in processes if process.is_running()])

    def has_booted(self):
        state = self.run_unchecked("systemctl is-system-running --wait").stdout.strip()
        return state in ("running", "degraded")


@contextmanager
def boot_machine(host):
    """Yield a machine on `host`, with a copy of the checkout in ~/opl.

    It has no route out of the test's network, so pip installs from a directory of wheels. All of
    its writes are kept in memory, and discarded when it stops.
    """
    wheel_directory = _download_wheels()  # first, since another test may be building the root
    command = [
        *host.wrapper,
        "systemd-nspawn",
        "--boot",
        "--register=no",
        "--keep-unit",
        "--console=passive",
        f"--directory={debian.build_bootable_root()}",
        "--volatile=overlay",
        f"--bind-ro={wheel_directory}:/wheels",
        "--machine=opl-test",
        "--resolv-conf=off",
        "--quiet",
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            machine = NspawnMachine(wait_until(lambda: _find_init_pid(process)))
            wait_until(machine.has_booted, timeout=600)
            machine.run("sudo tee /etc/pip.conf", "[global]\nno-index=true\nfind-links=/wheels")
            machine.run("sudo tee /etc/apt/apt.conf.d/offline", 'Acquire::Retries "0";')
            _copy_checkout(machine.home / "opl")
            yield machine
        finally:
            process.send_signal(signal.SIGTERM)  # starts an orderly shutdown


def _find_init_pid(nspawn_process):
    exit_status = nspawn_process.poll()
    assert exit_status is None, f"systemd-nspawn exited with status {exit_status}"
    for child in psutil.Process(nspawn_process.pid).children():
        if child.as_dict(["name"])["name"] == "systemd":
            return child.pid
    return None


def _copy_checkout(output_directory):
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    for name in ("deploy", "protocol", "hwprobe", "trainers", "daemon", "lab", "cli"):
        shutil.copytree(debian.CHECKOUT / name, output_directory / name, ignore=ignore_bytecode)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(debian.CHECKOUT / name, output_directory)


def _download_wheels():
    """Return a directory with the wheels that the installer and the tests need."""
    directory = debian.BUILD_DIRECTORY / "wheels"
    project = tomlkit.parse((debian.CHECKOUT / "pyproject.toml").read_text()).unwrap()["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["media"], "setuptools>=77", "bluezoo"]
    options = ("--python-version=3.11", "--only-binary=:all:", f"--dest={directory}")
    # For a Jetson's runtime wheel, and for the released version.
    older_requirements = ["numpy<2", "ml-dtypes", "onnx", "tokenizers<1"]
    older_requirements += extras["flower"] * SHOULD_TEST_FLOWER
    marker_path = directory / "requirements.txt"
    marker_text = "\n".join([*requirements, *older_requirements])
    if not marker_path.exists() or marker_path.read_text() != marker_text:
        for names in (requirements, older_requirements):
            debian.run_command(sys.executable, "-m", "pip", "download", *options, *names)
        marker_path.write_text(marker_text)
    return directory


def write_numpy_1_wheel(machine):
    """Write an ONNX Runtime wheel that needs numpy 1 without declaring that, as JetPack 6's does.

    Return its name in the user's home directory.
    """
    source_path = max(machine.root.glob("wheels/onnxruntime-*"))
    with (
        zipfile.ZipFile(source_path) as source,
        zipfile.ZipFile(machine.home / source_path.name, "w") as output,
    ):
        for name in source.namelist():
            content = source.read(name)
            if name == "onnxruntime/__init__.py":
                # An extension that was compiled against numpy 1 does this as it loads.
                content += b"\nfrom numpy.core._multiarray_umath import _ARRAY_API\n"
            output.writestr(name, content)
    return source_path.name
