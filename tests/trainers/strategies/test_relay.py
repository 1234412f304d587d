"""A summary that passes through a relay's store, in full and in compact form."""

from dataclasses import replace

import numpy as np
import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.certificates import NodeKey
from opl.protocol.documents import sign_document
from opl.protocol.errors import SessionClosedError
from opl.protocol.messages import SummaryReply
from opl.protocol.relay import DataAnnouncement
from opl.trainers.core.summary import SummaryAccumulator
from opl.trainers.strategies import summary_schedule
from opl.trainers.strategies.interface import Contributor, DataHolder
from opl.trainers.strategies.peer_group import NeighbourClient
from opl.trainers.strategies.relay import build_signed_source, build_statement, load_relayed_summary
from tests.system.protocol_client import build_test_model
from tests.trainers.strategies.fake_learner import FakeLearnerContext

KEY = NodeKey.generate_random()
TRUNK = build_test_model((), "cnn", image_size=8).trunk


class StoreLink:
    """Answers relay requests from `store`, and passes each payload through `tamper`."""

    def __init__(self, store, tamper=lambda payload: payload):
        self._store, self._tamper = store, tamper

    async def fetch_relayed_summary(self, request):
        statement, payload = load_relayed_summary(self._store, request)
        return statement, self._tamper(payload)


def create_store(path, source, summary, payload):
    path.mkdir()
    store = NodeStore(NodeDirectory(path), StorageSettings())
    store.set_summary(TRUNK.digest, KEY.node_id, (source, summary), payload)
    return store


async def request_from(link, compact):
    client = NeighbourClient(DataHolder("b", "b", "relay", {}, "", True), {}, link)
    return await client.request_relayed_summary(TRUNK, KEY.node_id, compact)


@pytest.fixture
def signed_summary():
    width = TRUNK.architecture.width
    accumulator = SummaryAccumulator(width)
    accumulator.add_samples("cat", np.random.default_rng(0).random((30, width), np.float32))
    summary = accumulator.build_summary()
    announcement = DataAnnouncement(
        origin=KEY.node_id,
        counter=2,
        withdrawal_counter=1,
        data_version="1",
        labels={"cat": 33},
        name="a",
    )
    reply, payload = SummaryReply(counts=summary.counts, trunk=TRUNK.digest), summary.to_bytes()
    document = sign_document(build_statement(announcement, width, None, reply, payload), KEY.pem)
    return (
        build_signed_source(document, payload, summary, KEY.node_id, TRUNK, None),
        summary,
        payload,
    )


async def test_compact_form_is_verified_after_each_of_two_relays(tmp_path, signed_summary):
    _, summary, payload = received = signed_summary
    for name in ("first", "second"):
        received = await request_from(StoreLink(create_store(tmp_path / name, *received)), True)
        assert (received.source.rank, received.source.counter) == (0, 2)
        assert len(received.payload) < len(payload) / 10
        np.testing.assert_allclose(received.summary.means, summary.means, rtol=0.01)


@pytest.mark.parametrize("compact", [False, True])
async def test_altered_payload_is_a_fault(tmp_path, signed_summary, compact):
    def flip_low_bit(payload):
        return payload[:-4] + bytes([payload[-4] ^ 1]) + payload[-3:]

    link = StoreLink(create_store(tmp_path / "relay", *signed_summary), flip_low_bit)
    with pytest.raises(SessionClosedError, match="its statement has the digest") as error:
        await request_from(link, compact)
    assert error.value.reason == "fault"


@pytest.mark.parametrize(("update_seconds", "expected_seconds"), [(0, 20), (60, 70), (1000, 300)])
def test_withdrawn_summary_is_kept_while_a_relay_fetches_its_replacement(
    tmp_path, monkeypatch, signed_summary, update_seconds, expected_seconds
):
    learner = FakeLearnerContext(tmp_path)
    model = learner.store.get_initial_model().stored_model
    schedule = summary_schedule.SummarySchedule(learner, model, ())
    schedule.sources = {KEY.node_id: signed_summary[0]}
    announcement = DataAnnouncement(
        origin=KEY.node_id,
        counter=3,
        withdrawal_counter=3,
        data_version="2",
        labels={"cat": 23},
        name="a",
    )
    monkeypatch.setattr(
        learner, "get_contributors", lambda: {KEY.node_id: Contributor(announcement)}
    )
    relay = DataHolder("b", "b", "relay", {}, "", True, relay_offers={model.trunk: {}})
    monkeypatch.setattr(
        learner, "get_holders", lambda: [replace(relay, is_updating=now < update_seconds)]
    )
    monkeypatch.setattr(summary_schedule, "_get_time", lambda: now)
    now = 0
    while not schedule.find_retractions(()):
        now += 10
    assert now == expected_seconds
