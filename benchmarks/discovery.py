"""Measures how soon nodes discover each other, notice a lost peer and reconnect.

    python -m benchmarks.discovery {arrival,fifty,stampede,drops,slow} [NUMBER]

Each node runs in its own network namespace, so this needs root.
"""

import argparse
import signal
import statistics
import time
from collections.abc import Callable
from functools import partial

import psutil

from benchmarks import harness
from opl.lab.daemons import DaemonProcess, LoopbackFleet
from tests.system.driver import get_model_labels, start_node
from tests.system.namespaces import NamespaceHost, NetworkBridge

IDLE_SECONDS = 30
MDNS_STARTUP_SECONDS = 20  # a new node has sent its initial mDNS queries by then
LABELS = ["trouser", "coat", "dress"]


def measure_arrival(round_count: int = 5) -> None:
    """Time the discovery and loss of a peer that starts, then of one that comes into range."""
    start_delays, kill_delays, in_range_delays, power_cut_delays = [], [], [], []
    with harness.create_fleet() as daemons, NetworkBridge(2) as hosts:
        observer, peer = (_add_idle_node(daemons, host) for host in hosts)
        observer.start(*hosts[0].wrapper)
        harness.measure_time_until(observer.get_status)

        def wait_for_peer_count(peer_count: int) -> float:
            return _measure_delay(lambda: observer.client.status()["peers"] == peer_count)

        for _ in range(round_count):
            peer.start(*hosts[1].wrapper)
            _measure_delay(peer.get_status)
            start_delays.append(wait_for_peer_count(1))
            peer.stop(signal.SIGKILL)
            kill_delays.append(wait_for_peer_count(0))
        for _ in range(round_count):
            hosts[1].disconnect_link()
            peer = _add_idle_node(daemons, hosts[1])
            peer.start(*hosts[1].wrapper)
            time.sleep(MDNS_STARTUP_SECONDS)
            hosts[1].restore_link()
            in_range_delays.append(wait_for_peer_count(1))
            hosts[1].disconnect_link()
            peer.stop(signal.SIGKILL)
            power_cut_delays.append(wait_for_peer_count(0))
    print(f"listed {_format_delays(start_delays)} after its daemon first answered")
    print(
        f"removed {_format_delays(kill_delays)} after a kill, "
        f"and {_format_delays(power_cut_delays)} after a power cut"
    )
    print(f"listed {_format_delays(in_range_delays)} after coming into range with no link event")


def measure_large_fleet(node_count: int = 50, *, is_simultaneous: bool) -> None:
    """Time mutual discovery among `node_count` nodes, then measure their idle cost.

    With `is_simultaneous`, all are launched at once, and each counts as started when it has
    imported its code. Otherwise each is launched once the previous one answers.
    """
    with harness.create_fleet() as daemons, NetworkBridge(node_count) as hosts:

        def lists_all_peers(daemon: DaemonProcess) -> bool:
            return harness.get_status_count(daemon, "peers") == node_count - 1

        for host in hosts:
            _add_idle_node(daemons, host)
        for daemon, host in zip(daemons, hosts, strict=True):
            last_start_time = time.monotonic()
            daemon.start(*host.wrapper)
            if not is_simultaneous:
                harness.measure_time_until(daemon.get_status)
        if is_simultaneous:
            harness.measure_time_until(
                lambda: all(daemon.log_path.stat().st_size for daemon in daemons)
            )
            last_start_time = time.monotonic()
        for daemon in daemons:
            harness.measure_time_until(partial(lists_all_peers, daemon), 300, 0.2)
        seconds = time.monotonic() - last_start_time
        print(f"all listed each other {seconds:.1f} s after the last started")

        time.sleep(MDNS_STARTUP_SECONDS)
        cpu_shares = harness.measure_cpu_shares(daemons, IDLE_SECONDS)
        max_resident_bytes = max(
            psutil.Process(daemon.process.pid).memory_info().rss for daemon in daemons
        )
        max_connection_count = max(len(host.list_tcp_connections()) for host in hosts)
        assert all(map(lists_all_peers, daemons)), "a node lost a peer while idle"
    print(
        f"idle: {statistics.mean(cpu_shares):.2%} of a core on average, "
        f"{max(cpu_shares):.2%} at most"
    )
    print(f"at most {max_connection_count} connections and {max_resident_bytes / 1e6:.0f} MB each")


def measure_link_drops(round_count: int = 4) -> None:
    """Time recovery after an 8 Mbit/s link drops during joint steps, with and without carrier."""
    with harness.create_fleet() as daemons, NetworkBridge(2) as hosts:
        learner = _start_learner_and_neighbour(daemons, hosts, 8, max_steps=100_000)
        harness.measure_time_until(
            lambda: "step" in (learner.get_status() or {}).get("activity", ""), 120
        )
        list_connections = hosts[1].list_tcp_connections

        def has_reconnected(old_connections: set[object]) -> bool:
            return bool(list_connections() - old_connections and learner.client.status()["peers"])

        def has_new_session(old_connections: set[object]) -> bool:
            has_old_connection = list_connections() & old_connections
            return bool(not has_old_connection and learner.client.status()["sessions"])

        for outage_seconds, keep_carrier in ((10, True), (10, False), (5, True)):
            reconnect_delays, session_delays = [], []
            for _ in range(round_count):
                hosts[0].disconnect_link(keep_carrier)
                time.sleep(outage_seconds)
                old_connections = list_connections()
                hosts[0].restore_link()
                reconnect_seconds = _measure_delay(partial(has_reconnected, old_connections))
                session_seconds = _measure_delay(partial(has_new_session, old_connections))
                reconnect_delays.append(reconnect_seconds)
                session_delays.append(reconnect_seconds + session_seconds)
                time.sleep(4)
            manner = "silently" if keep_carrier else "with loss of carrier"
            print(
                f"dropped {manner} for {outage_seconds} s: "
                f"the peer was listed again after {_format_delays(reconnect_delays)},\n"
                f"    and the learner was in a new session after {_format_delays(session_delays)}"
            )


def measure_slow_link(kilobits_per_second: int = 32) -> None:
    """Time an encounter on a link where one frame takes longer than a session may be silent."""
    with harness.create_fleet() as daemons, NetworkBridge(2) as hosts:
        learner = _start_learner_and_neighbour(
            daemons, hosts, kilobits_per_second / 1000, max_steps=0
        )
        seconds = harness.measure_time_until(
            lambda: get_model_labels(learner) == set(LABELS), 600, 0.5
        )
        interruption_count = len(harness.get_event_details(learner, "interrupted"))
        traffic_bytes = sum(hosts[0].read_traffic_counters())
        print(
            f"learned in {seconds:.0f} s, over {traffic_bytes / 1000:.0f} kB; "
            f"{interruption_count} interruptions"
        )


def _add_idle_node(daemons: LoopbackFleet, host: NamespaceHost) -> DaemonProcess:
    return daemons.add_node({**host.settings, "learning.enabled": False})


def _start_learner_and_neighbour(
    daemons: LoopbackFleet, hosts: NetworkBridge, megabits_per_second: float, max_steps: int
) -> DaemonProcess:
    """Start a neighbour that holds `LABELS` and a learner with no data. Return the learner."""
    options = {"start": False, "count": 200, "network__interfaces": ["eth0"]}
    start_node(daemons, LABELS, **options)
    learner = start_node(daemons, learning_enabled=True, steps=max_steps, **options)
    for daemon, host in zip(daemons, hosts, strict=True):
        host.limit_bandwidth(megabits_per_second)
        daemon.start(*host.wrapper)
    return learner


def _measure_delay(condition: Callable[[], object]) -> float:
    """Return the seconds until `condition` is true, at a resolution of 10 ms."""
    return harness.measure_time_until(condition, 60, 0.01)


def _format_delays(delays_seconds: list[float]) -> str:
    return f"{statistics.median(delays_seconds):.2f} s (at most {max(delays_seconds):.2f} s)"


CASES = {
    "arrival": measure_arrival,
    "fifty": partial(measure_large_fleet, is_simultaneous=False),
    "stampede": partial(measure_large_fleet, is_simultaneous=True),
    "drops": measure_link_drops,
    "slow": measure_slow_link,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument(
        "number",
        type=int,
        nargs="*",
        help="rounds for arrival and drops, nodes for fifty and stampede, kbit/s for slow",
    )
    arguments = parser.parse_args()
    CASES[arguments.case](*arguments.number)


if __name__ == "__main__":
    main()
