"""Checks that one `fleet revoke` reaches real nodes through partitions, restarts and wrong clocks.

    python -m benchmarks.revocation [--nodes 20] [--seed 0]

In each round every daemon is killed and started again, with a clock that is wrong by up to 50
years, in a random partition into chains of up to four nodes. The revoked board then calls each
node. Exactly those that have been in a chain with an informed node must refuse it.
"""

import argparse
import asyncio
import itertools
import random
import signal
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.settings_file import load_settings
from opl.lab.daemons import DaemonProcess
from tests.system.protocol_client import connect_client
from tests.system.topology import add_learner, set_links

MAX_CHAIN_LENGTH = 4
MAX_CLOCK_OFFSET_SECONDS = 50 * 365 * 86_400


async def is_refused(daemon: DaemonProcess, credentials: NodeCredentials) -> bool:
    port = load_settings(daemon.directory.settings_path).network.port
    async with connect_client(port, credentials.client_context) as client:
        reply = await client.send_request("invite", labels=["none"])
    return reply["reason"] == "blocked"  # a member gets "nothing_to_offer"


def find_refusing_indices(
    daemons: Sequence[DaemonProcess], credentials: NodeCredentials
) -> set[int]:
    return {
        index
        for index, daemon in enumerate(daemons)
        if asyncio.run(is_refused(daemon, credentials))
    }


def draw_chains(node_count: int, rng: random.Random) -> list[list[int]]:
    indices, chains = rng.sample(range(node_count), node_count), []
    while indices:
        length = rng.randint(2, MAX_CHAIN_LENGTH)
        chains.append(indices[:length])
        del indices[:length]
    return chains


def restart_in_chains(
    daemons: Sequence[DaemonProcess], chains: list[list[int]], rng: random.Random
) -> None:
    """Return when each node is connected to its neighbours in `chains`, and has settled."""
    for daemon in daemons:
        daemon.stop(signal.SIGKILL)
    links = [link for chain in chains for link in itertools.pairwise(chain)]
    set_links(daemons, links)
    site_directory = Path(__file__).absolute().with_name("clock_offset")
    for daemon in daemons:
        clock_path = daemon.directory.path.with_suffix(".clock")
        clock_path.write_text(str(rng.randint(-MAX_CLOCK_OFFSET_SECONDS, MAX_CLOCK_OFFSET_SECONDS)))
        daemon.start("env", f"PYTHONPATH={site_directory}", f"CLOCK_FILE={clock_path}")

    def is_connected() -> bool:
        return all(
            harness.is_settled(daemon)
            and harness.get_status_count(daemon, "peers") == sum(index in link for link in links)
            for index, daemon in enumerate(daemons)
        )

    harness.measure_time_until(is_connected, poll_interval_seconds=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with harness.create_fleet() as fleet:
        for _ in range(arguments.nodes + 1):
            add_learner(fleet, learning__enabled=False, dashboard__enabled=False)
        *daemons, stolen = fleet
        credentials = NodeCredentials.load(stolen.directory)
        harness.run_cli_json("-n", daemons[0].directory.path, "fleet", "revoke", credentials.id)
        informed_indices = {0}
        for round_number in itertools.count(1):
            chains = draw_chains(len(daemons), rng)
            restart_in_chains(daemons, chains, rng)
            informed_indices.update(*(x for x in chains if not informed_indices.isdisjoint(x)))
            refusing_indices = find_refusing_indices(daemons, credentials)
            print(
                f"round {round_number}: {len(chains)} partitions; {len(informed_indices)} nodes "
                f"have met an informed node, and {len(refusing_indices)} refuse the board",
                flush=True,
            )
            if refusing_indices != informed_indices:
                raise SystemExit(f"{refusing_indices} refuse, expected {informed_indices}")
            if len(informed_indices) == len(daemons):
                break


if __name__ == "__main__":
    main()
