"""Times `opl-cli fleet status` in a fleet of real daemons on loopback, from a board and a laptop.

    python -m benchmarks.fleet_status [--nodes 50] [--topology {mesh,relayed}]

In `mesh`, all nodes find each other by mDNS. In `relayed`, each connects only to its parent in a
tree with three children to a node, and the laptop only to the root. The laptop runs no daemon. The
command's time includes its start, and a run counts only if it lists every node's version.
"""

import argparse
import os
import time
from statistics import median

from benchmarks import harness
from opl.lab.daemons import DaemonProcess, reserve_port
from opl.protocol.errors import UnavailableError

CHILD_COUNT = 3
RUN_COUNT = 3
IDLE_SECONDS = 20


def count_signed_reports(daemon: DaemonProcess) -> int:
    try:
        return sum(bool(report["version"]) for report in daemon.client.get_fleet_status())
    except UnavailableError:
        return 0


def measure_command(title: str, node: DaemonProcess, node_count: int, keeps_records: bool) -> None:
    wall_seconds, cpu_seconds = [], []
    for _ in range(RUN_COUNT):
        if not keeps_records:
            node.directory.fleet_status_path.unlink(missing_ok=True)
        started_at, initial_times = time.monotonic(), os.times()
        reports = harness.run_cli_json("-n", node.directory.path, "fleet", "status")
        wall_seconds.append(time.monotonic() - started_at)
        cpu_seconds.append(sum(os.times()[2:4]) - sum(initial_times[2:4]))
        signed_count = sum(bool(report["version"]) for report in reports)
        assert signed_count >= node_count, f"{title}: {signed_count} of {node_count} nodes"
    print(
        f"{title}: {len(reports)} nodes in {median(wall_seconds):.2f} s "
        f"(at most {max(wall_seconds):.2f} s), with {median(cpu_seconds):.2f} CPU s",
        flush=True,
    )


def measure_fleet(node_count: int, is_mesh: bool) -> None:
    ports = [reserve_port() for _ in range(node_count)]
    with harness.create_fleet() as daemons:
        for index, port in enumerate([*ports, 0]):
            parent_port = ports[(index - 1) // CHILD_COUNT if port else 0]
            daemons.add_node(
                {
                    "network.port": port,
                    "network.mdns": is_mesh,
                    "network.peers": [] if is_mesh or not index else [f"127.0.0.1:{parent_port}"],
                    "learning.enabled": False,
                    "dashboard.enabled": False,
                }
            )
        *boards, laptop = daemons
        for board in boards:
            board.start()
            harness.measure_time_until(board.get_status)
        for board in (boards[0], boards[-1]):
            while count_signed_reports(board) < node_count:
                time.sleep(1)
        measure_command("a board", boards[-1], node_count, keeps_records=True)
        measure_command("a laptop's first run", laptop, node_count + 1, keeps_records=False)
        measure_command("a laptop's later run", laptop, node_count + 1, keeps_records=True)
        record_bytes = laptop.directory.fleet_status_path.stat().st_size / (node_count + 1)
        cpu_share = median(harness.measure_cpu_shares(boards, IDLE_SECONDS))
        print(f"{record_bytes:.0f} bytes a record; an idle node takes {cpu_share:.2%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50)
    parser.add_argument("--topology", choices=("mesh", "relayed"), default="mesh")
    arguments = parser.parse_args()
    measure_fleet(arguments.nodes, arguments.topology == "mesh")


if __name__ == "__main__":
    main()
