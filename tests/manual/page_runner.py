"""Runs the fenced blocks of one page in order, in a home directory of its own."""

import configparser
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tomlkit

from opl.daemon.client import Client
from opl.daemon.config.settings_file import build_settings, flatten_tables
from opl.lab.daemons import reserve_port
from opl.lab.scenario import Scenario
from opl.lab.sim.contact_schedule import read_contact_trace
from tests.manual.static_checks import check_command
from tests.mosquitto import MOSQUITTO_PATH, Mosquitto
from tests.system.driver import wait_until

# Whatever a page sets, these keep its nodes on loopback, off the hub, and quick.
ENVIRONMENT = {
    "OPL_NETWORK_INTERFACES": '["lo"]',
    "OPL_NETWORK_PORT": "0",
    "OPL_DASHBOARD_HOST": "127.0.0.1",
    "OPL_DASHBOARD_PORT": "0",
    "OPL_LEARNING_MAX_STEPS": "0",
    "OPL_MODEL_SOURCE": "cnn",
    "HF_HUB_OFFLINE": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_SHELL_PRELUDE_PATH = Path(__file__).with_name("shell.bash")
_INHERITED_VARIABLES = ("PYTHONPATH", "OPL_TEST_BLOCKING_REPORT")  # for the blocking detector
_ALLOWED_PROGRAMS = ("cat", "curl", "mkdir", "opl-cli", "opld", "sleep")
# A server's address, to listen on or to connect to. Both become one port on loopback.
_SERVER_ADDRESS = re.compile(r"\b(0\.0\.0\.0|[\w.-]*example\.org)(:\d+)?")
_EXTERNAL_HOST = re.compile(r"\b(?!127\.)\d+(\.\d+){3}\b|\w\.(com|example|lan|local|net|org)\b")


class ManualPageRunner:
    def __init__(self, home):
        self.home, self.output = home, ""
        self._skipped_commands_path = home / ".skipped"
        self._started_daemons_path = home / ".started"
        program_directory = home / ".bin"
        self._started_daemons_path.touch()
        program_directory.mkdir()
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        for name in _ALLOWED_PROGRAMS:
            program_path = shutil.which(name, path=search_path)
            assert program_path, f"{name} is not installed"
            (program_directory / name).symlink_to(program_path)
        (home / ".venv/bin").mkdir(parents=True)
        (home / ".venv/bin/activate").touch()
        self._server_port = reserve_port()
        self._server = f"127.0.0.1:{self._server_port}"
        self._broker = None
        self._environment = {
            **ENVIRONMENT,
            "HOME": home,
            "USER": "pi",
            "PATH": program_directory,
            "OPL_NODE": home / "node",
            "SKIPPED_COMMANDS": self._skipped_commands_path,
            "STARTED_DAEMONS": self._started_daemons_path,
            **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
            "LANG": "C.UTF-8",
        }

    def run_block(self, block):
        runners = {
            "sh": self._run_shell,
            "python": self._run_python,
            "toml": self._validate_toml,
            "csv": self._validate_trace,
        }
        runners |= {"ini": configparser.ConfigParser().read_string, "text": lambda _: None}
        assert block.language in runners, f"{block.location}: mark the block as one of {[*runners]}"
        try:
            runners[block.language](block.text)
        except Exception as error:
            raise AssertionError(f"{block.location}: {error!r}\n{block.text}") from error

    def check_daemons(self):
        for _, directory in self._list_daemons():
            with Client(self.home / directory) as client:
                wait_until(lambda: client.status()["settled"])
        log = self.home / "opld.log"
        assert not log.exists() or "Traceback" not in log.read_text()

    def close(self):
        if self._broker:
            self._broker.stop()
        for pid, _ in self._list_daemons():
            with suppress(psutil.NoSuchProcess):
                daemon = psutil.Process(int(pid))
                for process in (*daemon.children(), daemon):
                    process.send_signal(signal.SIGKILL)

    def _list_daemons(self):
        return [line.split(" ", 1) for line in self._started_daemons_path.read_text().splitlines()]

    def _run_shell(self, text):
        # The shell's `opld` returns once the daemon is up, and no other long-running program runs.
        text = re.sub(r" &( +#.*)?$", "", text, flags=re.MULTILINE)
        text = re.sub(r"(certificates \S+) \S+example\.org", r"\1 localhost", text)
        if "output mqtt" in text and not self._broker:
            if not MOSQUITTO_PATH:
                pytest.skip("mosquitto is not installed")
            self._broker = Mosquitto(self.home, port=self._server_port)
            self._broker.start()
        text = _SERVER_ADDRESS.sub(self._server, text)
        assert not _EXTERNAL_HOST.search(text), "name any other host HOST.example.org"
        self._skipped_commands_path.write_text("")
        result = subprocess.run(
            [
                shutil.which("bash"),
                "--norc",
                "-c",
                f"{_SHELL_PRELUDE_PATH.read_text()}\nset -x\n{text}",
            ],
            cwd=self.home,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        print(result.stdout, result.stderr)
        assert result.returncode == 0, result.stderr[-400:]
        self.output += result.stdout
        for command in self._skipped_commands_path.read_text().split("\0\36\0")[:-1]:
            check_command(command.split("\0"))

    def _run_python(self, text):
        if "flwr" in text:
            pytest.importorskip("flwr", reason="Flower needs Python 3.11")
        exec(text, {"print": self._record_print})

    def _record_print(self, *values):
        self.output += " ".join(map(str, values)) + "\n"

    def _validate_toml(self, text):
        values = tomlkit.parse(text).unwrap()
        if "nodes" in values:
            self._scenario = Scenario.from_dict(values, self.home, "the scenario")
        else:
            build_settings(flatten_tables(values), "opl.toml")

    def _validate_trace(self, text):
        """Read a contact trace for the scenario that precedes it."""
        (trace := self.home / "trace.csv").write_text(text)
        read_contact_trace(trace, [node.name for node in self._scenario.nodes])
