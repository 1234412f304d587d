"""A learner and its neighbours in one process, with real data, request handlers and store."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import SessionClosedError, translate_to_session_errors
from opl.trainers import standalone
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions, Inventory
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier
from opl.trainers.request_handler import RequestHandler, SampleScope
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, DataHolder, LinkEstimate
from opl.trainers.strategies.options import LearningOptions
from opl.trainers.strategies.registry import create_strategy
from tests import fashion_mnist
from tests.system.protocol_client import build_test_model

ENGINE = load_engine("ort", 1)
# Three overlapping pairs that cover all five labels.
LABEL_PAIRS = [["t-shirt", "trouser"], ["pullover", "dress"], ["coat", "t-shirt"]]

_MEMORY_BUDGET_BYTES = 1 << 28


def create_scanned_catalog(path, index_path):
    catalog = Catalog(DataOptions(path=path), index_path)
    list(catalog.scan_files())
    return catalog


@dataclass
class FakeNeighbour:
    """A holder, which is also the `SessionLink` to itself."""

    name: str
    catalog: Catalog
    tamper: Callable | None = None  # maps a request and its reply's payload to a new payload
    delay: float = 0.0  # seconds before each reply
    link_estimate: LinkEstimate = field(default_factory=LinkEstimate)
    is_readable: bool = True
    has_data_source: bool = True
    transferred_bytes: int = 0  # of payloads
    requests: list[str] = field(default_factory=list)  # their types
    close_error: SessionClosedError | None = None

    async def load_model(self, model):
        scope = SampleScope(self.catalog, model.trunk, self.name != LOCAL_HOLDER_ID, version="")
        self._handler = RequestHandler(
            ENGINE, model, scope, RequestCaches(), np.random.default_rng(0)
        )

    async def send_request(self, request, payload):
        self.requests.append(request.type)
        await asyncio.sleep(self.delay)
        with translate_to_session_errors():
            reply, reply_payload = run_to_completion(
                self._handler.handle_request(request, payload, _MEMORY_BUDGET_BYTES)
            )
        self.transferred_bytes += len(payload) + len(reply_payload)
        if self.tamper:
            reply_payload = self.tamper(request, reply_payload)
        return reply, reply_payload

    async def close(self, error):
        self.close_error = error or self.close_error


class FakeLearnerContext:
    """A `LearnerContext` whose holders are its `neighbours`, until their session fails."""

    id = "learner"
    total_memory_bytes = float("inf")
    blocked_peer_ids = frozenset()
    refusing_names = frozenset()

    def __init__(self, root, model="cnn", image_size=fashion_mnist.SMALL_IMAGE_SIZE, **options):
        self.options = LearningOptions(**options)
        self.store = NodeStore(NodeDirectory(root), StorageSettings())
        self.neighbours = []
        self._root = root
        self._initial_model = self.store.save_initial_model(
            "", build_test_model((), model, image_size=image_size)
        )
        self._created_neighbour_count = 0
        self.restart_strategy()

    def restart_strategy(self, **arguments):
        self.strategy = create_strategy(self, self._initial_model, **arguments)

    def set_options(self, **changes):
        self.options = self.options.model_copy(update=changes)

    def add_neighbour(self, labels, count=60, start=0, label_names=None, **fields):
        """Add a holder of `count` images of each of `labels`, renamed to any `label_names`."""
        self._created_neighbour_count += 1
        number = self._created_neighbour_count
        path = fashion_mnist.write_npz(self._root / f"{number}.npz", labels, count, start)
        if label_names:
            np.savez(path, **{**np.load(path), "classes": label_names})
        catalog = create_scanned_catalog(path, self._root / f"index{number}")
        neighbour = FakeNeighbour(f"node{number}", catalog, **fields)
        self.neighbours.append(neighbour)
        return neighbour

    def add_local_data(self, labels, **arguments):
        """Add the learner's own data as a holder, with the arguments of `add_neighbour`."""
        local_holder = self.add_neighbour(labels, **arguments)
        local_holder.name = LOCAL_HOLDER_ID
        return local_holder

    def restore_database_backup(self):
        """Restart from the backup, which holds the state at the moment of the last promotion."""
        self.store.close()
        directory = NodeDirectory(self._root)
        directory.database_path.write_bytes(b"corrupt" * 2000)
        self.store = NodeStore.open_and_repair(directory, StorageSettings())
        self.restart_strategy()

    async def run_until_settled(self):
        while True:
            if pause := await self.strategy.run_iteration():
                if pause.is_settled:
                    return pause
                await asyncio.sleep(pause.timeout_seconds)

    def load_served_classifier(self):
        return Classifier(ENGINE, self.store.load_model(self.store.get_served_model()))

    def evaluate_served_model(self, labels):
        catalog = create_scanned_catalog(fashion_mnist.TEST_DATA_PATH, self._root / "test")
        return standalone.evaluate_classifier(self.load_served_classifier(), catalog, labels)

    def list_promotion_reasons(self):
        """Return the reason of each version, oldest first."""
        return [version.reason for version in reversed(self.store.list_versions())]

    def get_holders(self):
        return [self._to_holder(node) for node in self.neighbours if not node.close_error]

    def get_contributors(self):
        return {}

    def publish_relay_offers(self, offers, is_updating):
        self.relay_offers = offers

    async def open_session(self, holder):
        return next(node for node in self.neighbours if node.name == holder.id)

    def set_activity(self, activity):
        self.activity = activity

    def publish_training_status(self, training_status):
        self.training_status = training_status

    def _to_holder(self, neighbour):
        inventory = neighbour.catalog.inventory() if neighbour.is_readable else Inventory()
        return DataHolder(
            id=neighbour.name,
            node_id=neighbour.name,
            name=neighbour.name,
            labels=inventory.shared,
            data_version=inventory.shared_version,
            is_available=neighbour.name not in self.refusing_names,
            link_estimate=neighbour.link_estimate,
            has_data_source=neighbour.has_data_source,
        )
