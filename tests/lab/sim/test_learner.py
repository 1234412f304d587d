"""A simulated learner follows the daemon's rules for sessions, offers and retention."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from opl.daemon.config.settings import Settings, StorageSettings
from opl.lab.sim.backend import SimulatedNode, SimulationBackend
from opl.lab.sim.learner import SimulatedLearner
from opl.lab.sim.link import SimulatedBoard
from opl.lab.sim.store import InMemoryLearnerStore
from opl.lab.sim.virtual_time import run_in_virtual_time
from opl.protocol.errors import InvalidInputError, SessionClosedError, UnavailableError
from opl.protocol.limits import MAX_SESSIONS
from opl.protocol.messages import EvaluationRequest
from opl.trainers.data.inventory import Inventory
from opl.trainers.strategies.interface import Promotion, SummarySource
from tests import fashion_mnist
from tests.system.protocol_client import build_test_model

PEER_INVENTORY = Inventory(labels={"coat": 40, "dress": 40}, shared={"coat": 40})


def create_board(node_index, inventory):
    settings = Settings(name=f"node{node_index}")
    return SimulatedBoard(SimulatedNode(node_index, settings, (), inventory, None, 10, 20))


def create_learner_with_peer():
    """Return a learner without data, the board of a peer in range, and the holder for that peer."""
    boards = {0: create_board(0, Inventory()), 1: create_board(1, PEER_INVENTORY)}
    learner = SimulatedLearner(
        None, boards[0], boards, build_test_model(()), 0.005, 0, on_status_change=lambda _: None
    )
    learner.begin_contact(1, math.inf)
    return learner, boards[1], learner.get_holders()[-1]


def test_history_distinguishes_refusal_from_interruption():
    async def record_failures():
        learner, peer_board, holder = create_learner_with_peer()
        link = await learner.open_session(holder)
        await link.close(SessionClosedError("gone", "the peer is out of range"))
        for index in range(MAX_SESSIONS):
            peer_board.slots.acquire_slot(f"other{index}", 0.0)
        with pytest.raises(SessionClosedError):
            await learner.open_session(holder)
        return learner.store.history

    interruption, refusal = run_in_virtual_time(record_failures())
    assert (interruption["event"], refusal["event"]) == ("interrupted", "refused")
    assert refusal["detail"].startswith("full: ") and "; retry in " in refusal["detail"]


@pytest.mark.parametrize(
    ("labels", "expectation"),
    [
        (("coat", "trouser"), nullcontext()),
        (("coat", "dress"), pytest.raises(SessionClosedError, match="no model to offer")),
    ],
)
def test_model_with_unshared_label_is_not_offered(labels, expectation):
    async def fetch_model():
        learner, peer_board, holder = create_learner_with_peer()
        peer_board.served_model = build_test_model(labels)
        link = await learner.open_session(holder)
        return await link.fetch_model()

    with expectation:
        assert run_in_virtual_time(fetch_model()).head.labels == labels


@pytest.mark.parametrize(
    ("error", "expected_reason"),
    [
        (UnavailableError("no samples", reason="nothing_to_offer"), "nothing_to_offer"),
        (UnavailableError("not finite", reason="fault"), "fault"),
        (InvalidInputError("wrong shape"), "unsupported"),
    ],
)
def test_request_failure_closes_session_with_its_reason(tmp_path, error, expected_reason):
    def raise_error(*_):
        raise error

    backend = SimulationBackend(tmp_path, tmp_path / "features", fashion_mnist.TEST_DATA_PATH, 0)
    handler = SimpleNamespace(model=build_test_model(()), handle_request=raise_error)
    node = create_board(1, PEER_INVENTORY).node
    with pytest.raises(SessionClosedError) as error_info:
        backend.handle_request(node, True, handler, EvaluationRequest(), b"")
    assert error_info.value.reason == expected_reason


def test_store_keeps_summaries_of_initial_checkpointed_and_latest_trunks():
    models = [build_test_model(("coat",), seed=seed) for seed in range(5)]
    initial_model, *versions = models
    store = InMemoryLearnerStore(initial_model, StorageSettings(versions=2), lambda _: None)
    store.set_checkpoint("checkpoint", (versions[0], b""))
    entry = (SummarySource("1", {"coat": 40}, 1.0), None)
    store.set_summary(initial_model.trunk.digest, "peer", entry)

    async def promote_versions():
        for model in versions:
            store.set_summary(model.trunk.digest, "peer", entry)
            store.promote_model(Promotion(model, "test", {}, {}), initial_model.trunk.digest)

    run_in_virtual_time(promote_versions())
    has_summary = [bool(store.get_summary_sources(model.trunk.digest)) for model in models]
    assert has_summary == [True, True, False, True, True]
    assert store.load_model(store.get_served_model()) is versions[-1]
