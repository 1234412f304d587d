"""Measures a node's memory, open files and disk use over many encounters, then its idle cost.

    python -m benchmarks.soak [--encounters 2000]

Each encounter is with a new peer, and the node is both its learner and its neighbour.
"""

import argparse
import asyncio
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import harness
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.model_transfer import fetch_model
from opl.daemon.network.transport import PRESENCE_PATH, SESSION_PATH, PeerTransport
from opl.daemon.storage.blob_store import BlobStore
from opl.lab.daemons import DaemonProcess, LoopbackFleet
from opl.protocol import messages
from opl.protocol.errors import SessionClosedError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.data.catalog import Catalog
from opl.trainers.engines.load import load_engine
from opl.trainers.request_handler import RequestHandler, SampleScope
from tests import fashion_mnist
from tests.system.protocol_client import build_test_model, create_credentials, open_session

STORAGE_QUOTAS = {"storage.cache_mb": 16, "storage.summaries": 10, "storage.history": 500}
NODE_LABELS = ["coat", "dress"]
PEER_LABELS = ["trouser", "pullover"]
CONCURRENT_PEER_COUNT = 4
REPORT_COUNT = 10
IDLE_SECONDS = 30
MESSAGE_TIMEOUT_SECONDS = 60
ENCOUNTER_TIMEOUT_SECONDS = 120
REQUEST_MEMORY_BYTES = 256 * MEBIBYTE


class TransientPeers:
    """Emulates the node's peers. Each has a new key and a new model, and the data of `catalog`."""

    def __init__(self, daemons: LoopbackFleet, catalog: Catalog) -> None:
        self._fleet = daemons.fleet
        self._node_port = daemons[0].get_status()["port"]
        self._catalog = catalog
        self._inventory = catalog.inventory()
        self._engine = load_engine("ort", 1)
        self._caches = RequestCaches()
        self._blob_store = BlobStore(daemons.root / "peers")
        self._blob_store.directory.mkdir()

    async def run_encounters(self, peer_numbers: range) -> None:
        for first_number in peer_numbers[::CONCURRENT_PEER_COUNT]:
            batch = range(first_number, first_number + CONCURRENT_PEER_COUNT)
            await asyncio.gather(*map(self._run_encounter, batch))

    async def _run_encounter(self, peer_number: int) -> None:
        """Request a summary from the node, and serve it until it has requested an evaluation."""
        transport = PeerTransport(create_credentials(self._fleet))
        evaluated = asyncio.Event()
        profile = messages.NodeProfile(
            name=f"v{peer_number}",
            run="0",
            accepting=True,
            data=self._inventory.schema_,
            labels=self._inventory.shared,
            data_version="1",
        )
        async with transport:
            transport.set_handlers({SESSION_PATH: partial(self._serve_session, evaluated)})
            await transport.bind_hosts({"127.0.0.1"}, 0)
            presence = await transport.connect_channel("127.0.0.1", self._node_port, PRESENCE_PATH)
            await presence.send_message(messages.HelloMessage(port=transport.port))
            await presence.send_message(profile)
            async with open_session(self._node_port, self._fleet, NODE_LABELS) as client:
                await client.upload_model(build_test_model(NODE_LABELS, seed=peer_number))
                reply = await client.send_request("summarise", labels=NODE_LABELS)
                assert reply["type"] == "summarised", f"expected a summary, got {reply!r:.200}"
            await asyncio.wait_for(evaluated.wait(), ENCOUNTER_TIMEOUT_SECONDS)
            await presence.close(SessionClosedError("done", ""))

    async def _serve_session(self, evaluated: asyncio.Event, channel: PeerChannel) -> None:
        await channel.expect_message(messages.InvitationMessage, MESSAGE_TIMEOUT_SECONDS)
        await channel.send_message(messages.AcceptMessage())
        while True:
            message, payload = await channel.expect_message(
                messages.WireMessage, MESSAGE_TIMEOUT_SECONDS
            )
            if isinstance(message, messages.ManifestMessage):
                handler = await self._create_request_handler(channel, message)
                continue
            computation = handler.handle_request(message, payload, REQUEST_MEMORY_BYTES)
            await channel.send_message(*run_to_completion(computation))
            if isinstance(message, messages.EvaluationRequest):
                evaluated.set()

    async def _create_request_handler(
        self, channel: PeerChannel, message: messages.ManifestMessage
    ) -> RequestHandler:
        model_id, _ = await fetch_model(channel, self._blob_store, message.manifest, lambda _: None)
        model = self._blob_store.read_model(model_id)
        scope = SampleScope(self._catalog, model.trunk, shared=True, version="")
        return RequestHandler(self._engine, model, scope, self._caches, np.random.default_rng())


def measure_footprint(daemon: DaemonProcess) -> str:
    """Wait for the node to settle, and report the resources of its daemon and each worker."""
    harness.measure_time_until(lambda: harness.is_settled(daemon))
    daemon_process = psutil.Process(daemon.process.pid)
    processes = daemon_process, *daemon_process.children()
    resident_sizes = " + ".join(f"{process.memory_info().rss / 1e6:.1f}" for process in processes)
    file_counts = " + ".join(str(process.num_fds()) for process in processes)
    disk_bytes = sum(path.stat().st_size for path in daemon.directory.path.rglob("*"))
    return (
        f"{resident_sizes} MB resident, {file_counts} open files, {disk_bytes / 1e6:.1f} MB on disk"
    )


def read_modification_times(daemon: DaemonProcess) -> dict[Path, int]:
    paths = daemon.log_path, *daemon.directory.path.rglob("*")
    return {path: path.stat().st_mtime_ns for path in paths}


def measure_idle_cost(daemon: DaemonProcess) -> str:
    """Wait for the workers to exit, and report the daemon's CPU use and writes after that."""
    process = psutil.Process(daemon.process.pid)
    harness.measure_time_until(lambda: not process.children())
    time.sleep(1)
    initial_times = read_modification_times(daemon)
    initial_written_bytes = process.io_counters().write_bytes
    (cpu_share,) = harness.measure_cpu_shares([daemon], IDLE_SECONDS)
    written_bytes = process.io_counters().write_bytes - initial_written_bytes
    changed_count = len(read_modification_times(daemon).items() - initial_times.items())
    return (
        f"{cpu_share:.2%} of a core, {written_bytes} bytes written, {changed_count} files changed"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encounters", type=int, default=2000)
    encounter_count = parser.parse_args().encounters
    if encounter_count < REPORT_COUNT:
        parser.error(f"--encounters must be at least {REPORT_COUNT}, got {encounter_count}")
    report_interval = encounter_count // REPORT_COUNT
    with harness.create_fleet() as daemons:
        node_data = fashion_mnist.write_image_directory(daemons.root / "data", NODE_LABELS)
        node = daemons.add_node(
            {
                "data.path": str(node_data),
                "model.source": "cnn",
                "learning.max_steps": 0,
                **STORAGE_QUOTAS,
            }
        )
        harness.run_until_settled(daemons)
        peer_data = fashion_mnist.write_npz(daemons.root / "peers.npz", PEER_LABELS, 30)
        with harness.open_catalog(peer_data) as catalog:
            peers = TransientPeers(daemons, catalog)
            for start in range(0, encounter_count, report_interval):
                stop = start + report_interval
                asyncio.run(peers.run_encounters(range(start, stop)))
                print(f"after {stop}: {measure_footprint(node)}", flush=True)
        print(f"idle: {measure_idle_cost(node)}; {measure_footprint(node)}")
        log = node.log_path.read_text()
        assert "Traceback" not in log, f"the daemon logged a traceback: {log[-4000:]}"


if __name__ == "__main__":
    main()
