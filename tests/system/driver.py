"""Functions that drive real daemons and `opl-cli` as a user would."""

import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
from click.testing import CliRunner

from opl.cli.main import cli
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_store import NodeStore
from tests import fashion_mnist
from tests.system.forked_processes import run_forked

OPL_CLI = Path(sys.executable).with_name("opl-cli")


def run_cli_unchecked(*arguments, **options):
    """Run `opl-cli`. With an `env`, which libraries read at import, it is not forked."""
    if options.keys() <= {"cwd", "input"}:
        return run_forked("opl.cli.main", arguments, timeout=200, **options)
    command = [OPL_CLI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def run_cli(*arguments, **options):
    result = run_cli_unchecked(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_cli_json(daemon, *arguments):
    return json.loads(run_cli("-n", daemon.directory.path, *arguments, "--json"))


def run_command(*arguments):
    """Return the JSON output of a command that runs in this process, which saves its imports."""
    result = CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_cli_failure(*arguments, **options):
    """Return the single line of standard error with which the command fails."""
    result = run_cli_unchecked(*arguments, **options)
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def wait_until(condition, timeout=90):
    """Return the first true result of `condition`, or fail with the values that it last saw."""
    __tracebackhide__ = True
    deadline, interval_seconds = time.monotonic() + timeout, 0.02
    while time.monotonic() < deadline:
        if value := condition():
            return value
        # The interval grows, since each poll takes time from the daemon that must answer it.
        interval_seconds = min(1.2 * interval_seconds, 0.2)
        time.sleep(interval_seconds)
    value, inner_results = _call_and_trace(condition)
    if not value:
        raise AssertionError(
            "\n".join([f"after {timeout} s, the last value was {value!r}", *inner_results])
        )
    return value


def _call_and_trace(condition):
    """Return the result of `condition`, and a line for the result of each call that it made.

    Most conditions are comparisons, whose own result is only False.
    """
    lines, caller = [], sys._getframe()

    def record_return(frame, event, result):
        if event == "return" and frame.f_back and frame.f_back.f_back is caller:
            lines.append(f"{frame.f_code.co_name} returned {result!r:.2000}")

    sys.setprofile(record_return)
    try:
        return condition(), lines
    finally:
        sys.setprofile(None)


def start_node(
    fleet,
    labels=(),
    *,
    learning_enabled=False,
    steps=0,
    count=60,
    as_directory=False,
    start=True,
    **settings,
):
    """Add a node with `count` images of each of `labels`. Give `settings` as `table__key`."""
    changes = {
        "model.source": "cnn",
        "learning.enabled": learning_enabled,
        "learning.max_steps": steps,
    }
    if labels:
        write_data, suffix = (
            (fashion_mnist.write_image_directory, "")
            if as_directory
            else (fashion_mnist.write_npz, ".npz")
        )
        data_path = fleet.root / f"data{len(fleet) + 1}{suffix}"
        changes["data.path"] = str(write_data(data_path, labels, count, len(fleet) * count % 400))
    changes |= {key.replace("__", "."): value for key, value in settings.items()}
    daemon = fleet.add_node(changes)
    if start:
        daemon.start()
    return daemon


def wait_until_settled(daemon):
    return wait_until(lambda: (status := daemon.get_status()) and status["settled"] and status)


def get_model_labels(daemon):
    status = daemon.get_status()
    return set(status["model"]["labels"]) if status and status["model"] else set()


def get_event_details(daemon, event):
    with closing(NodeStore(daemon.directory, StorageSettings())) as store:
        return [line["detail"] for line in store.get_history(1000) if line["event"] == event]


def get_worker_processes(daemon):
    return psutil.Process(daemon.process.pid).children()


def request_api(daemon, method, path, body=b""):
    """Return the HTTP status and the JSON body of a control API request."""
    with daemon.directory.open_socket_address() as address, socket.socket(socket.AF_UNIX) as stream:
        stream.connect(address)
        connection = http.client.HTTPConnection("node")
        connection.sock = stream
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, json.load(response)
