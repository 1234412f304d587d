"""The installer and the service under a real systemd.

The tests run in order on one machine, each from the state that the previous one left. Building a
release is slow, so the last published commit and this checkout are each built only once.
"""

import json
import re
import shutil
import time
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from opl.lab.daemons import LoopbackFleet
from tests import fashion_mnist
from tests.machines.nspawn import SHOULD_TEST_FLOWER, USER_HOME, boot_machine, write_numpy_1_wheel
from tests.released.harness import RELEASED_COMMIT, install_release, is_commit_available
from tests.system.driver import start_node, wait_until
from tests.system.namespaces import NetworkBridge

INSTALL_COMMAND = "sudo opl/deploy/install.sh" + " --flower" * SHOULD_TEST_FLOWER
DATA_DIRECTORY = 'my 100% "own" $photos'
RUNTIME_PATH = "/opt/opl/current/lib/python3.11/site-packages/onnxruntime"
PRINT_CONFIGURATION_COMMAND = "cat /var/lib/opl/opl.toml && systemctl cat opl"
FLEET_LABELS = {"t-shirt", "trouser", "pullover", "dress"}
BLUEZ_POLICY = """<busconfig>
  <policy user="root"><allow own="org.bluez"/><allow send_type="method_call"/></policy>
  <policy group="bluetooth"><allow send_destination="org.bluez"/></policy>
</busconfig>"""
# Signal handlers run in the main thread, so this blocks the event loop and no other thread.
HANG_SITECUSTOMIZE = """import signal, time
def block_event_loop(*_):
    time.sleep(3600)
signal.signal(signal.SIGUSR2, block_event_loop)
"""
# The unit's own watchdog interval of a minute would only make the test longer.
HANG_DROP_IN = """[Service]
Environment=PYTHONPATH=/opt/hang
WatchdogSec=10
"""


class NodeSnapshot(NamedTuple):
    node_id: str
    model: dict
    predictions: list  # for images of a label that only the peer holds


@pytest.fixture(scope="module")
def hosts():
    with NetworkBridge(2) as bridge:
        yield bridge


@pytest.fixture(scope="module")
def fleet(hosts, tmp_path_factory):
    """A fleet with one running peer, on the second host."""
    with LoopbackFleet(tmp_path_factory.mktemp("peer")) as daemons:
        peer = start_node(daemons, ["pullover", "dress"], start=False, **hosts[1].settings)
        peer.start(*hosts[1].wrapper)
        yield daemons


@pytest.fixture(scope="module")
def pi(hosts):
    with boot_machine(hosts[0]) as machine:
        data_directory = machine.home / DATA_DIRECTORY
        fashion_mnist.write_image_directory(data_directory, ["t-shirt", "trouser"], 40)
        fashion_mnist.write_image_directory(machine.home / "new", ["dress"], 10, start_index=500)
        machine.run("sudo chown -R pi: . && sudo groupadd --system bluetooth")
        yield machine


def get_status(pi, options=""):
    """Return the node's status, or None if the daemon does not respond."""
    result = pi.run_unchecked(f"opl-cli {options} status --json")
    return json.loads(result.stdout) if result.returncode == 0 else None


def poll_until(condition):
    """Call `wait_until` with a long timeout and interval, since each poll starts processes."""
    return wait_until(lambda: condition() or time.sleep(1), timeout=300)


def take_snapshot(pi):
    status = poll_until(lambda: get_status(pi))
    predictions = json.loads(pi.run("opl-cli predict new --json"))
    # The model's other fields are incomplete until the first scan after a start.
    model = {key: status["model"][key] for key in ("version", "name", "labels")}
    return NodeSnapshot(status["id"], model, predictions)


def read_journal(pi, options=""):
    return pi.run(f"sudo journalctl --no-pager {options}")


def get_current_release(pi):
    return pi.run("readlink /opt/opl/current")


def uninstall_keeping_build(pi):
    """Uninstall, check that nothing remains, then restore the release to avoid another build."""
    pi.run("sudo cp -al /opt/opl /opt/saved && sudo rm -rf /opt/saved/current /opt/saved/opened")
    pi.run(f"{INSTALL_COMMAND} --uninstall")
    assert pi.get_unit_property("LoadState") == "not-found"
    pi.run_expecting_failure(
        "pgrep -u opl || ls /opt/opl || ls /usr/local/bin/opl* || sudo -u opl test -x ."
    )
    assert not pi.run("find /etc/systemd/system -name '*opl*'")
    pi.run("sudo mv /opt/saved /opt/opl")


def test_unsupported_system_or_invalid_input_changes_nothing(pi, fleet):
    for program, script, expected_message in (
        ("getconf", "echo 32", "32-bit"),
        ("python3", '[ "$1" = --version ] && echo Python 3.8.10', "has Python 3.8.10"),
    ):
        stub_path = f"{program}/{program}"
        pi.run(f"mkdir {program}; cat >{stub_path}; chmod +x {stub_path}", f"#!/bin/sh\n{script}")
        command = f"sudo env PATH=$PWD/{program}:$PATH opl/deploy/install.sh"
        assert expected_message in pi.run_expecting_failure(command)
    assert "sudo" in pi.run_expecting_failure("opl/deploy/install.sh")
    for options, expected_message in (
        ("--data nowhere", "does not exist"),
        ("--data /tmp", "move it out of the temporary directory"),
        ("--node ../etc", "--node must be"),
        ("--allow /dev/null", "--allow takes v4l2"),
        ("--join opl1-abc", "give --join alone"),
        ("--join opl2-abc", "give --join alone"),
    ):
        assert expected_message in pi.run_expecting_failure(f"{INSTALL_COMMAND} {options}")
    assert "not a fleet's token" in pi.run_expecting_failure(f"{INSTALL_COMMAND} --join", "hello")
    assert not [*pi.root.glob("opt/*"), *pi.root.glob("var/lib/opl")]
    pi.run_expecting_failure("id opl")


def test_unreadable_data_is_reported_with_working_fix(pi):
    pi.run(f"chmod 700 '{DATA_DIRECTORY}/trouser'")
    error_output = pi.run_expecting_failure(f"{INSTALL_COMMAND} --data '{DATA_DIRECTORY}'")
    assert "cannot read" in error_output and "trouser" in error_output
    pi.run(error_output.splitlines()[-1])
    pi.run(f"sudo -u opl ls '{DATA_DIRECTORY}/trouser'")
    pi.run_expecting_failure("sudo -u opl ls .")


@pytest.mark.skipif(
    not is_commit_available(RELEASED_COMMIT), reason=f"needs the commit {RELEASED_COMMIT}"
)
def test_upgrade_of_released_installation_keeps_id_data_and_model(pi, hosts, fleet, tmp_path):
    install_release(RELEASED_COMMIT, tmp_path)
    shutil.copytree(tmp_path / "opl", pi.home / "released")
    options = f"--data '{DATA_DIRECTORY}' --join --name barn --model cnn --set learning.max_steps=0"
    pi.run(f"sudo released/deploy/install.sh {options}", fleet.fleet.token)
    pi.run("opl-cli wait --peers 1 --timeout 600")
    fleet[0].stop()  # so that a lost model cannot be learned again
    expected_snapshot = take_snapshot(pi)
    assert set(expected_snapshot.model["labels"]) == FLEET_LABELS
    expected_data = get_status(pi)["data"]
    assert expected_data["labels"] == {"t-shirt": 40, "trouser": 40}
    previous_release = get_current_release(pi)
    previous_configuration = pi.run(PRINT_CONFIGURATION_COMMAND)

    pi.run("""sed -i 's/^version = .*/version = "99.0"/' opl/pyproject.toml""")
    runtime_wheel = write_numpy_1_wheel(pi)
    install_command = f"{INSTALL_COMMAND} --runtime {runtime_wheel}"
    for directive, expected_message in (
        ("RuntimeMaxSec=3", "opl stopped after its start"),
        (f"InaccessiblePaths={RUNTIME_PATH}", "a trial prediction failed"),
    ):
        pi.run(f"sed -i.good '/^Type=/a {directive}' opl/deploy/opl.service")
        error_output = pi.run_expecting_failure(f"{install_command} --set storage.versions=7")
        assert expected_message in error_output and "earlier release is running" in error_output
        assert get_current_release(pi) == previous_release and get_status(pi)["model"]
        assert pi.run(PRINT_CONFIGURATION_COMMAND) == previous_configuration
        pi.run("mv opl/deploy/opl.service.good opl/deploy/opl.service")

    assert "running as barn" in pi.run(install_command)
    release = get_current_release(pi)
    print("the release takes", pi.run(f"du --summarize --apparent-size --si {release}"))
    assert pi.run("opl-cli --version").endswith("99.0")
    assert pi.run("ls -d /opt/opl/releases/*") == release != previous_release
    assert release in pi.run(f"ps -o args= {pi.get_unit_property('MainPID')}")
    assert pi.run("ls /opt/opl/runtime") == runtime_wheel
    assert "numpy==1." in pi.run(f"{release}/bin/pip check && {release}/bin/pip freeze")
    if SHOULD_TEST_FLOWER:
        pi.run(f"{release}/bin/python -c 'import flwr, opl.daemon.federation.client'")
    pi.run("opl-cli wait --timeout 600")
    # The head is solved again, from the absent peer's stored summary and all of the node's samples.
    snapshot = take_snapshot(pi)
    assert (snapshot.node_id, set(snapshot.model["labels"])) == (
        expected_snapshot.node_id,
        FLEET_LABELS,
    )
    pairs = list(zip(snapshot.predictions, expected_snapshot.predictions, strict=True))
    assert sum(new["label"] == old["label"] for new, old in pairs) >= 0.75 * len(pairs)
    versions = json.loads(pi.run("opl-cli model list --json"))
    assert expected_snapshot.model["version"] in [version["version"] for version in versions]
    assert get_status(pi)["data"].items() >= expected_data.items()
    assert pi.run("sudo opl-cli token") == fleet.fleet.token

    # The next test is of a first installation.
    uninstall_keeping_build(pi)
    pi.run("sudo rm -r /var/lib/opl && sudo gpasswd --delete pi opl")
    fleet[0].start(*hosts[1].wrapper)


def test_new_service_learns_from_peer_and_does_not_expose_token(pi, fleet):
    token = fleet.token
    started_at = pi.run("date +%s.%6N")
    # The hub is unreachable, so the node falls back to `cnn`.
    options = f"--data '{DATA_DIRECTORY}' --join --name shed --set learning.max_steps=20"
    with pi.start_command(f"{INSTALL_COMMAND} {options}") as installer:
        installer.stdin.write(f"{token}\n")
        installer.stdin.close()
        while installer.poll() is None:
            assert token not in pi.list_command_lines()
            time.sleep(0.25)
        output = installer.stdout.read() + installer.stderr.read()
    assert installer.returncode == 0 and "running as shed" in output, output
    assert pi.get_unit_property("ActiveState") == "active"
    assert pi.get_unit_property("UnitFileState") == "enabled"

    pi.run("opl-cli wait --peers 1 --timeout 600")
    assert set(get_status(pi)["model"]["labels"]) == FLEET_LABELS
    assert json.loads(pi.run("opl-cli peers --json"))[0]["via"] == ["mdns"]
    predicted_labels = [prediction["label"] for prediction in take_snapshot(pi).predictions]
    assert predicted_labels.count("dress") >= 6
    assert pi.run(f"ps -o user= {pi.get_unit_property('MainPID')}") == "opl"
    pi.run_expecting_failure("sudo grep -rFf - /var/lib/opl", token)
    assert token not in output + read_journal(pi) + pi.run("systemctl show opl")
    info_log = read_journal(pi, f"-t opld -o cat -p 6..6 --since @{started_at}")
    assert info_log.startswith("running shed as")
    assert "Traceback" not in read_journal(pi, f"--since @{started_at}")
    assert not pi.run("sudo find opl ! -user pi")
    assert "usermod -aG opl" in pi.run_expecting_failure("sudo -u nobody opl-cli status")


def test_unit_is_valid_and_hardened(pi):
    assert not pi.run("systemd-analyze verify --recursive-errors=no opl.service 2>&1")
    print(pi.run("sudo systemd-analyze security --threshold=20 opl").splitlines()[-1])
    pi.run("systemd-analyze security --offline=true --threshold=20 opl/deploy/opl.service")
    nsenter = f"sudo nsenter --mount --target {pi.get_unit_property('MainPID')}"
    assert "Read-only" in pi.run_expecting_failure(f"{nsenter} touch {USER_HOME}/new/file")
    pi.run(f"{nsenter} touch '{USER_HOME}/{DATA_DIRECTORY}/.file'")
    assert pi.get_unit_property("DevicePolicy") == "closed"
    assert not pi.get_unit_property("DeviceAllow")
    assert "nvpmodel.service" in pi.get_unit_property("After").split()
    # As one file, the two lists stay equal when a Jetson's power mode changes.
    same_file_test = "test /sys/devices/system/cpu/present -ef /sys/devices/system/cpu/online"
    pi.run(f"{nsenter} {same_file_test} && ! {same_file_test}")


def test_sensors_and_bluetooth_work_inside_sandbox(pi):
    """Both are emulated: in /sys, and on the real system bus, which admits only their group."""
    pi.run("sudo mount -t tmpfs none /sys/class")
    pi.run("sudo mkdir -p /sys/class/bluetooth/hci0 /sys/class/thermal/thermal_zone0")
    pi.run("sudo tee /sys/class/thermal/thermal_zone0/temp", "51000")
    pi.run("sudo tee /etc/dbus-1/system.d/bluez.conf && sudo systemctl reload dbus", BLUEZ_POLICY)
    pi.run("/opt/opl/current/bin/pip install --no-compile --target bluezoo bluezoo")
    bluez_command = "$PWD/bluezoo/bin/bluezoo --auto-enable --adapter 02:00:00:00:00:01"
    pi.run(f"sudo systemd-run --unit bluez --setenv PYTHONPATH=$PWD/bluezoo {bluez_command}")
    pi.run("sudo systemctl restart opl")
    assert get_status(pi)["temperature"] == 51
    poll_until(lambda: get_status(pi)["bluetooth"] == "on (hci0)")
    pi.run("sudo systemctl stop bluez")
    # A later test expects the installer to report this.
    rfkill_path = "/sys/class/rfkill/rfkill0"
    pi.run(f"sudo mkdir -p {rfkill_path} && sudo tee {rfkill_path}/name", "hci0")
    pi.run(f"sudo tee {rfkill_path}/soft", "1")


def test_service_reloads_and_reports_data_that_becomes_unreadable(pi):
    def count_start_messages():
        return read_journal(pi, "-t opld").count("running shed")

    def find_suggested_command():
        match = re.search("`(sudo setfacl .*?)`", read_journal(pi, "-t opld -p warning"))
        return match[1] if match else None

    pid = pi.get_unit_property("MainPID")
    initial_count = count_start_messages()
    pi.run("sudo systemctl reload opl")
    poll_until(lambda: count_start_messages() > initial_count)

    pi.run(f"setfacl -x u:opl {USER_HOME}")
    suggested_command = poll_until(find_suggested_command)
    assert suggested_command in pi.get_unit_property("StatusText")
    pi.run(suggested_command)
    poll_until(lambda: get_status(pi)["data"]["labels"])
    assert pi.get_unit_property("MainPID") == pid


def test_commands_under_sudo_leave_no_files_owned_by_root(pi):
    for command in ("set storage.versions=9", "model rollback", "model release", "doctor"):
        pi.run_unchecked(f"sudo opl-cli {command}")
    assert "versions = 9" in pi.run("cat /var/lib/opl/opl.toml")
    assert not pi.run("sudo find /var/lib/opl /var/cache/opl ! -user opl")
    pi.run("opl-cli wait --peers 1 --timeout 600")


def test_service_restarts_after_kill_and_after_hang(pi):
    expected_snapshot = take_snapshot(pi)
    pi.run(f"sudo kill -KILL {pi.get_unit_property('MainPID')}")
    poll_until(lambda: pi.get_unit_property("NRestarts") == "1")
    assert take_snapshot(pi) == expected_snapshot

    pi.run("sudo mkdir /opt/hang && sudo tee /opt/hang/sitecustomize.py", HANG_SITECUSTOMIZE)
    drop_in_path = "/etc/systemd/system/opl.service.d/hang.conf"
    pi.run(f"sudo tee {drop_in_path}", HANG_DROP_IN)
    pi.run("sudo systemctl daemon-reload && sudo systemctl restart opl")
    pi.run(f"sudo kill -USR2 {pi.get_unit_property('MainPID')}")
    poll_until(lambda: pi.get_unit_property("NRestarts") == "1")
    assert "Watchdog timeout" in read_journal(pi, "-u opl")
    assert "in block_event_loop" in read_journal(pi, "-t opld")
    pi.run(f"sudo rm {drop_in_path} && sudo systemctl daemon-reload")
    assert take_snapshot(pi) == expected_snapshot


def test_named_node_shares_limits_and_gets_only_its_own_devices(pi, fleet):
    pid = pi.get_unit_property("MainPID")
    options = f"--node mic --join --data '{DATA_DIRECTORY}' --set learning.enabled=false"
    output = pi.run(f"{INSTALL_COMMAND} {options}", fleet.token)
    assert f"opl@mic is running as {pi.run('uname -n')}-mic" in output
    assert "Installing" not in output
    status = get_status(pi, "-n mic")
    assert (status["port"], urlsplit(status["dashboard"]).port) == (4775, 4776)
    assert status["bluetooth"] == "off: network.bluetooth is off"
    poll_until(lambda: status["id"] in pi.run("opl-cli peers --json"))
    assert pi.get_unit_property("Slice", "opl@mic") == pi.get_unit_property("Slice")
    assert pi.get_unit_property("MemoryMax", pi.get_unit_property("Slice")).isdecimal()

    result = pi.run_unchecked("sudo opl-cli -n mic source add birds alsa:hw:9")
    assert result.returncode == 0 and "Installing the decoders" in result.stderr, result.stderr
    pi.run("/opt/opl/current/bin/python -c 'import av'")
    assert pi.get_unit_property("DeviceAllow", "opl@mic") == "char-alsa rw"
    assert "audio" in pi.run(f"ps -o supgrp= {pi.get_unit_property('MainPID', 'opl@mic')}")

    # The service's user can write the settings, which grants nothing.
    pi.run("sudo -u opl opl-cli -n mic set sources.door.url=/dev/video0")
    assert "--node mic --allow v4l2" in pi.run("sudo opl-cli -n mic source remove birds 2>&1")
    assert not pi.get_unit_property("DeviceAllow", "opl@mic")

    # A setting with which the daemon cannot listen is rolled back.
    error_output = pi.run_expecting_failure(f"{INSTALL_COMMAND} --node mic --set network.port=4765")
    assert "opl@mic did not start" in error_output and get_status(pi, "-n mic")["port"] == 4775
    assert not pi.get_unit_property("DeviceAllow") and pi.get_unit_property("MainPID") == pid


def test_node_is_kept_through_reinstall_and_uninstall(pi, fleet):
    fleet[0].stop()  # so that a lost model cannot be learned again
    expected_snapshot = take_snapshot(pi)
    output = pi.run(f"{INSTALL_COMMAND} --name 'old shed' --join", fleet.token)
    assert "Installing" not in output and "running as old shed" in output
    assert "hci0 is blocked by rfkill" in output and "rfkill unblock" in output
    assert take_snapshot(pi) == expected_snapshot

    uninstall_keeping_build(pi)
    assert "Installing" not in pi.run(INSTALL_COMMAND)
    assert take_snapshot(pi) == expected_snapshot
    poll_until(lambda: get_status(pi)["data"]["labels"])

    assert get_status(pi, "-n mic")
    pi.run(f"{INSTALL_COMMAND} --uninstall --node mic")
    assert "systemctl start opl@mic" in pi.run_expecting_failure("opl-cli -n mic status")
    assert pi.get_unit_property("UnitFileState", "opl@mic") == "disabled" and get_status(pi)
