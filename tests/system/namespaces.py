"""Hosts on one bridge, each in a network namespace, with links that can be throttled or cut.

    with NetworkBridge(2) as hosts:
        for host in hosts:
            host.limit_bandwidth(20)
            host.add_latency(5)
            fleet.add_node(host.settings).start(*host.wrapper)

The namespaces are anonymous. Each is kept alive by a process that exits with the test process.
"""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

_TCP_ESTABLISHED = "01"  # the state column of /proc/net/tcp
_LINK_TIMEOUT_SECONDS = 60


def describe_missing_prerequisites(*programs):
    """Return why namespaces or `programs` cannot be used on this host, or "" if they can."""
    required_programs = "ip", "tc", "nsenter", *programs
    if missing_programs := [name for name in required_programs if not shutil.which(name)]:
        return f"needs {', '.join(missing_programs)}"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root, to create network namespaces"
    return ""


class NetworkNamespace:
    """A namespace that exists until `stack` closes. A command runs in it under `wrapper`."""

    def __init__(self, stack):
        self._stack = stack
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(process)
        assert process.stdout.readline(), "cannot create a network namespace"
        self.pid = process.pid
        self.wrapper = "nsenter", f"--net=/proc/{self.pid}/ns/net"

    def run(self, *command, **options):
        """Run `command` in the namespace, and return its standard output."""
        options = {"check": True, "stdout": subprocess.PIPE, "text": True, **options}
        return subprocess.run([*self.wrapper, *map(str, command)], **options).stdout

    def run_ip_commands(self, *lines):
        return self.run("ip", "-batch", "-", input="\n".join(lines))

    def spawn_process(self, *command, **options):
        """Start `command` in the namespace. It is terminated when the namespace closes."""
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, **options}
        command = [*self.wrapper, "setpriv", "--pdeathsig", "TERM", *map(str, command)]
        process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(process.terminate)
        return process


class NamespaceHost(NetworkNamespace):
    """A host whose `eth0` is a veth pair, with the other end in the namespace `switch`."""

    def __init__(self, stack, switch, number, assign_ipv4):
        super().__init__(stack)
        self._switch = switch
        self._number = number
        self._switch_port = f"port{number}"
        self._bridge_port = self._switch_port  # the interface that is attached to br0
        self.address = f"10.76.0.{number}"
        self.settings = {"network.interfaces": ["eth0"], "network.port": 4765}
        switch.run_ip_commands(
            f"link add {self._switch_port} type veth peer name eth0 netns {self.pid}",
            f"link set {self._switch_port} master br0 up",
        )
        self.run_ip_commands("link set lo up", "link set eth0 up")
        if assign_ipv4:
            self.run_ip_commands(f"address add {self.address}/24 dev eth0")

    def limit_bandwidth(self, megabits):
        """Limit the link to `megabits` per second in each direction."""
        qdisc = "root", "tbf", "rate", f"{megabits}mbit", "burst", "16kb", "latency", "100ms"
        self.run("tc", "qdisc", "replace", "dev", "eth0", *qdisc)
        self._switch.run("tc", "qdisc", "replace", "dev", self._switch_port, *qdisc)

    def add_latency(self, milliseconds):
        """Delay this host's link in each direction. Call this once; two hosts' delays add up."""
        switch = self._switch
        host_tap = f"hosttap{self._number}"
        switch_tap = f"switchtap{self._number}"
        host_bridge = f"hostbr{self._number}"
        switch.run_ip_commands(
            f"link add {host_bridge} up type bridge mcast_snooping 0",
            *(f"tuntap add {tap} mode tap" for tap in (host_tap, switch_tap)),
            f"link set {self._switch_port} master {host_bridge}",
            f"link set {host_tap} master {host_bridge} up",
            f"link set {switch_tap} master br0 up",
        )
        self._bridge_port = switch_tap
        directory = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="opl-"))
        hub_path = Path(directory) / "hub"
        switch.spawn_process(
            "vde_switch", "--hub", "--tap", host_tap, "--sock", hub_path, stderr=subprocess.DEVNULL
        )
        _wait_for_condition(hub_path.joinpath("ctl").exists, f"the control socket in {hub_path}")
        switch.spawn_process(
            "wirefilter",
            "-v",
            f"{hub_path}:tap://{switch_tap}",
            "-d",
            milliseconds,
            stderr=subprocess.DEVNULL,
        )
        for tap in (host_tap, switch_tap):
            _wait_for_condition(
                lambda tap=tap: "state UP" in switch.run_ip_commands(f"link show {tap}"),
                f"interface {tap} to come up",
            )

    def disconnect_link(self, keep_carrier=True):
        """Cut the link. With `keep_carrier`, packets are dropped silently, as on ad-hoc Wi-Fi."""
        if keep_carrier:
            self._switch.run_ip_commands(f"link set {self._bridge_port} nomaster")
        else:
            self._switch.run_ip_commands(f"link set {self._switch_port} down")

    def restore_link(self):
        self._switch.run_ip_commands(
            f"link set {self._bridge_port} master br0", f"link set {self._switch_port} up"
        )

    def list_tcp_connections(self):
        """Return the local and the remote address of each established TCP connection."""
        tables = (Path(f"/proc/{self.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
        rows = (line.split() for table in tables for line in table.splitlines())
        return {(row[1], row[2]) for row in rows if row[3] == _TCP_ESTABLISHED}

    def read_traffic_counters(self):
        """Return the bytes received and sent on `eth0`, including headers."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counts = next(line for line in lines if "eth0:" in line).partition(":")[2].split()
        return int(counts[0]), int(counts[8])


class NetworkBridge(list):
    """A list of `count` hosts. Without `assign_ipv4`, they have only link-local IPv6 addresses."""

    def __init__(self, count, assign_ipv4=True):
        self._stack = stack = ExitStack()
        self.switch = NetworkNamespace(stack)
        self.switch.run_ip_commands("link add br0 up type bridge mcast_snooping 0")
        super().__init__(
            NamespaceHost(stack, self.switch, index + 1, assign_ipv4) for index in range(count)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def _wait_for_condition(condition, description):
    deadline = time.monotonic() + _LINK_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.02)
