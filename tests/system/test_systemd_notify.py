"""A real daemon, with the test acting as systemd."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from opl.daemon.config.settings_file import update_settings_file
from tests.system.driver import (
    get_worker_processes,
    request_api,
    start_node,
    wait_until,
    wait_until_settled,
)


@pytest.fixture
def systemd(monkeypatch):
    name = f"opl-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.settimeout(90)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        monkeypatch.setenv("WATCHDOG_USEC", "400000")
        yield listener


def receive_notification(systemd):
    return dict(line.split("=", 1) for line in systemd.recv(4096).decode().split("\n"))


def receive_until(systemd, text):
    """Return the first notification that contains `text`. A pause would let the queue fill."""
    deadline = time.monotonic() + 90
    while text not in str(message := receive_notification(systemd)):
        assert time.monotonic() < deadline, (
            f"systemd was never sent {text!r}; the last was {message}"
        )
    return message


def test_watchdog_heartbeats_stop_while_the_loop_is_blocked(
    fleet, toy_node, systemd, blocking_report_path
):
    daemon, missing_path = toy_node, fleet.root / "gone<6>\x7f"
    update_settings_file(daemon.directory.settings_path, {"data.path": str(missing_path)})
    daemon.start()
    assert receive_notification(systemd)["READY"] == "1"
    assert daemon.get_status()
    # Until a new process has its own command line, it shows its parent's environment too.
    (worker,) = wait_until(lambda: get_worker_processes(daemon))
    wait_until(lambda: "opl.daemon.worker" in worker.cmdline())
    assert "NOTIFY_SOCKET" not in wait_until(worker.environ)
    assert r"gone<6>\x7f does not exist" in receive_until(systemd, "does not exist")["STATUS"]
    assert receive_notification(systemd)["WATCHDOG"] == "1"
    assert daemon.log_path.read_text().count("does not exist") == 1

    # Reading a named pipe blocks the loop, and leaves every other thread running.
    pipe_path = fleet.root / "pipe"
    os.mkfifo(pipe_path)
    with ThreadPoolExecutor() as executor:
        executor.submit(request_api, daemon, "POST", f"/v1/toy/fault?kind=read&path={pipe_path}")
        with pipe_path.open("w"):
            systemd.settimeout(1)
            with pytest.raises(TimeoutError):
                for _ in range(30):
                    receive_notification(systemd)
    blocking_report_path.write_text("")
    systemd.settimeout(90)
    assert receive_notification(systemd)["WATCHDOG"] == "1"

    wait_until_settled(daemon)
    while select.select([systemd], [], [], 0)[0]:  # a full queue would drop the last message
        receive_notification(systemd)
    daemon.send_signal(signal.SIGTERM)
    assert receive_until(systemd, "STOPPING")["STOPPING"] == "1"
    assert daemon.stop() == 0


def test_readiness_is_not_reported_if_the_port_is_taken(fleet, systemd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        daemon = start_node(fleet, network__port=listener.getsockname()[1])
        assert daemon.process.wait(90) == 1
    assert not select.select([systemd], [], [], 0)[0]


def test_repeated_signals_do_not_prevent_a_clean_exit(fleet):
    daemon = start_node(fleet)
    wait_until_settled(daemon)
    for signal_number in cycle([signal.SIGTERM, signal.SIGINT, signal.SIGHUP]):
        if daemon.process.poll() is not None:
            break
        daemon.send_signal(signal_number)
        time.sleep(0.002)
    assert daemon.stop() == 0


@pytest.mark.parametrize("is_journal_stream", [True, False])
def test_journal_lines_have_a_priority_and_no_time(tmp_path, is_journal_stream):
    script = """
import logging
from opl.daemon.runtime.logs import configure_logging
configure_logging()
logging.getLogger("opl").info("met %s", "a\\n<0>peer")
logging.getLogger("opl").error("failed", exc_info=ValueError("cause"))
"""
    with (tmp_path / "log").open("w") as log:
        stream = os.fstat(log.fileno())
        environment = {
            "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino + (not is_journal_stream)}"
        }
        subprocess.run([sys.executable, "-c", script], stderr=log, env=environment, check=True)
    lines = (tmp_path / "log").read_text().splitlines()
    if is_journal_stream:
        assert lines == [r"<6>met a\n<0>peer", "<3>failed", "<3>ValueError: cause"]
    else:
        assert lines[0][8:] == r" met a\n<0>peer"
