"""Avahi and an emulated BlueZ, each of which a test runs on a private D-Bus."""

import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.system.driver import wait_until

_BUS_CONFIG = """<busconfig>
  <listen>unix:path={socket_path}</listen>
  <auth>EXTERNAL</auth>
  <policy context="default">
    <allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
  </policy>
</busconfig>"""
_AVAHI_CONFIG = "[server]\nhost-name=board\n[publish]\npublish-workstation=no\n"
_PRIVATE_RUN_WRAPPER = (
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs none /run && exec "$@"',
    "-",
)


@contextmanager
def run_background_process(*command, **options):
    """Run `command` until the block ends or this process dies."""
    wrapped_command = ["setpriv", "--pdeathsig", "TERM", *map(str, command)]
    with subprocess.Popen(wrapped_command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_private_bus():
    """Yield a temporary directory, and the command prefix that makes this bus the system bus."""
    with tempfile.TemporaryDirectory(prefix="opl-") as directory_name:
        directory = Path(directory_name)
        socket_path = directory / "bus"
        config_path = directory / "bus.conf"
        config_path.write_text(_BUS_CONFIG.format(socket_path=socket_path))
        command = "dbus-daemon", "--nofork", "--nosyslog", f"--config-file={config_path}"
        with run_background_process(*command, stderr=subprocess.DEVNULL):
            wait_until(socket_path.exists)
            yield directory, ("env", f"DBUS_SYSTEM_BUS_ADDRESS=unix:path={socket_path}")


class AvahiDaemon:
    """The log and the view of an `avahi-daemon` that `start_avahi` runs."""

    def __init__(self, host, bus_wrapper, log_path):
        self._host = host
        self._bus_wrapper = bus_wrapper
        self._log_path = log_path

    def list_resolved_services(self):
        """Return the line that `avahi-browse` prints for each opl service that it resolves."""
        output = self._host.run(*self._bus_wrapper, "avahi-browse", "-rtp", "_opl._tcp")
        return [line for line in output.splitlines() if line.startswith("=")]

    def read_log(self):
        return self._log_path.read_text()


@contextmanager
def start_avahi(host):
    """Yield an `AvahiDaemon` that runs in the network namespace of `host`."""
    with start_private_bus() as (directory, bus_wrapper):
        log_path = directory / "avahi.log"
        config_path = directory / "avahi.conf"
        config_path.write_text(_AVAHI_CONFIG)
        # Avahi's PID file and socket have fixed paths, so it needs a private /run.
        wrapper = *host.wrapper, *_PRIVATE_RUN_WRAPPER, *bus_wrapper
        command = "avahi-daemon", "--no-drop-root", "--no-chroot", "--no-rlimits", "-f", config_path
        with (
            log_path.open("w") as log_file,
            run_background_process(*wrapper, *command, stderr=log_file),
        ):
            avahi = AvahiDaemon(host, bus_wrapper, log_path)
            wait_until(lambda: "startup complete" in avahi.read_log())
            yield avahi


class EmulatedBluetoothAdapters:
    """Emulated adapters from hci0 up, all in range of each other.

    The bus runs from construction, and BlueZ from `start`. A command uses them under `wrapper`.
    """

    def __init__(self, count, bytes_per_second=1e6):
        self._adapter_count = count
        self._bytes_per_second = bytes_per_second
        self._process = None
        self._exit_stack = ExitStack()
        directory, self.wrapper = self._exit_stack.enter_context(start_private_bus())
        self._log_path = directory / "radio.log"
        self._log_path.touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def start(self):
        command = sys.executable, "-m", "tests.system.bluetooth_emulation"
        arguments = self._adapter_count, self._bytes_per_second, self._log_path
        repository_root = Path(__file__).parents[2]
        self._process = self._exit_stack.enter_context(
            run_background_process(*self.wrapper, *command, *arguments, cwd=repository_root)
        )

    def start_silent_caller(self, adapter_index, called_index, *flags):
        """Return the process of a device that is connected to `called_index`, and sends nothing."""
        command = sys.executable, "-m", "tests.system.silent_caller"
        arguments = f"hci{adapter_index}", f"02:00:00:00:00:{called_index + 1:02X}", *flags
        options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE}
        process = self._exit_stack.enter_context(
            run_background_process(*self.wrapper, *command, *arguments, **options)
        )
        assert process.stdout.readline() == b"connected\n"
        return process

    def kill(self):
        self._process.kill()
        self._process.wait()

    def set_powered(self, adapter_index, is_powered):
        self._call_bluez(
            f"/org/bluez/hci{adapter_index}",
            "org.freedesktop.DBus.Properties.Set",
            "string:org.bluez.Adapter1",
            "string:Powered",
            f"variant:boolean:{is_powered}".lower(),
        )

    def remove_adapter(self, adapter_index):
        method = "org.bluezoo.Manager1.RemoveAdapter"
        self._call_bluez("/org/bluezoo", method, f"byte:{adapter_index}")

    def read_transmitted(self, *kinds):
        """Return the content of each logged record of `kinds`: "advert", "read" or "write"."""
        complete_lines = self._log_path.read_text().split("\n")[:-1]
        records = (line.partition(" ") for line in complete_lines)
        return [bytes.fromhex(content) for kind, _, content in records if kind in kinds]

    def read_scan_times(self, adapter_index):
        """Return the start and end times of the adapter's scans. The count is odd during one."""
        records = (struct.unpack("Bd", record) for record in self.read_transmitted("scan"))
        return [timestamp for index, timestamp in records if index == adapter_index]

    def _call_bluez(self, *arguments):
        command = "dbus-send", "--system", "--print-reply", "--dest=org.bluez", *arguments
        subprocess.run([*self.wrapper, *command], check=True, stdout=subprocess.DEVNULL)
