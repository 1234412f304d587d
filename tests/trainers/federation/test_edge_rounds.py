"""Edge rounds with fake group members."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from opl.protocol import messages as m
from opl.protocol.errors import SessionClosedError
from opl.trainers.core.serialization import pack_bfloat16, unpack_bfloat16
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.federation.edge_rounds import CloudRound
from opl.trainers.federation.selection import ClientSelector
from opl.trainers.federation.selection_options import SelectionOptions
from tests.fashion_mnist import LABELS
from tests.system.protocol_client import build_test_model
from tests.trainers.strategies.fake_learner import FakeLearnerContext

MODEL = build_test_model(LABELS[:3], "cnn")
BLOCKS = MODEL.trunk.architecture.block_names
REQUEST = m.TrainRequest(blocks=BLOCKS, batch=16, optimiser="sgd", rate=0.01, epochs=1, seed=7)
LAYOUT = UpdateLayout(MODEL, BLOCKS)
MEMBERSHIP = m.EdgeGroupMembership(edge="a" * 24, memory=1 << 30)


@pytest.fixture
def context(tmp_path):
    context = FakeLearnerContext(tmp_path)
    context.add_neighbour(LABELS[:2], 15)
    context.add_neighbour(LABELS[1:4], 25, start=50)
    return context


def create_full_selector(**options):
    return ClientSelector(SelectionOptions(selection="all", **options))


def create_cloud_round(context):
    def get_members():
        return [(holder, MEMBERSHIP) for holder in context.get_holders()]

    return CloudRound(MODEL, get_members, context.open_session)


async def test_edge_round_is_sample_weighted_mean_of_member_updates(context):
    deltas, sample_counts = [], []
    for neighbour in context.neighbours:
        await neighbour.load_model(MODEL)
        reply, content = await neighbour.send_request(REQUEST, b"")
        deltas.append(unpack_bfloat16(content, LAYOUT.size))
        sample_counts.append(reply.samples)
    expected = np.average(deltas, axis=0, weights=sample_counts)

    async with create_cloud_round(context) as cloud:
        await cloud.run_edge_round(REQUEST, create_full_selector())
        delta = LAYOUT.flatten_weights(cloud.model.weights) - LAYOUT.flatten_weights(MODEL.weights)
        assert np.abs(delta - expected).max() < 1e-6 < np.abs(expected).max() / 1000
        for _ in range(2):
            await cloud.run_edge_round(REQUEST, create_full_selector())
    assert cloud.rounds[-1].loss < 0.9 * cloud.rounds[0].loss
    assert list(cloud.sample_counts.values()) == sample_counts


def inflate_update(request, content):
    return pack_bfloat16(np.full(LAYOUT.size, 1e9, np.float32))


def truncate_update(request, content):
    return content[:-2]


@pytest.mark.parametrize("tamper", [inflate_update, truncate_update])
async def test_invalid_update_is_excluded(context, tamper):
    faulty_member = context.add_neighbour(LABELS[:1], 15, tamper=tamper)
    async with create_cloud_round(context) as cloud:
        await cloud.run_edge_round(REQUEST, create_full_selector())
    assert cloud.sample_counts.keys() == {"node1", "node2"}
    assert faulty_member.close_error.reason == "fault"


async def test_late_member_is_dropped_and_round_without_replies_fails(context):
    context.neighbours[1].delay = 1000
    async with create_cloud_round(context) as cloud:
        # Fake members block the event loop, so node1 replies before the deadline can expire.
        selector = create_full_selector(deadline=0.5)
        await asyncio.wait_for(cloud.run_edge_round(REQUEST, selector), 100)
        assert cloud.sample_counts.keys() == {"node1"}
        del context.neighbours[0]
        with pytest.raises(SessionClosedError, match="node2 missed the deadline"):
            await cloud.run_edge_round(REQUEST, create_full_selector(deadline=0.01))


async def test_automatic_deadline_does_not_drop_late_majority(context):
    class ShortDeadlineSelector(ClientSelector):
        def plan_round(self, *args):
            plan = super().plan_round(*args)
            return replace(plan, deadline_seconds=0.001, timeout_seconds=0.01)

    for neighbour in context.neighbours:
        neighbour.delay = 0.1
    selector = ShortDeadlineSelector(SelectionOptions(selection="all"))
    async with create_cloud_round(context) as cloud:
        await cloud.run_edge_round(REQUEST, selector)
    assert cloud.sample_counts


async def test_new_member_is_probed_once_and_joins_during_cloud_round(context):
    selector = ClientSelector(SelectionOptions(deadline=1000))
    async with create_cloud_round(context) as cloud:
        await cloud.run_edge_round(REQUEST, selector)
        context.add_neighbour(LABELS[2:3], 15)
        await cloud.run_edge_round(REQUEST, selector)
    assert [len(neighbour.requests) for neighbour in context.neighbours] == [4, 4, 3]
    assert len(cloud.sample_counts) == 3


async def test_proximal_term_pulls_towards_the_loaded_model(context):
    """One SGD step from an offset differs from a plain one by -rate * mu * offset."""
    neighbour = context.neighbours[0]
    await neighbour.load_model(MODEL)
    offset = np.random.default_rng(0).choice([-1 / 64, 1 / 64], LAYOUT.size).astype(np.float32)
    deltas = []
    for mu in (0, 50):
        request = REQUEST.model_copy(update={"steps": 1, "proximal_mu": mu})
        _, content = await neighbour.send_request(request, pack_bfloat16(offset))
        deltas.append(unpack_bfloat16(content, LAYOUT.size))
    assert np.allclose(deltas[1] - deltas[0], -REQUEST.rate * 50 * offset, rtol=0.05)


async def test_member_that_ignores_the_proximal_term_is_excluded(context):
    released_member = context.neighbours[1]
    send_request = released_member.send_request
    released_member.send_request = lambda request, payload: send_request(REQUEST, payload)
    async with create_cloud_round(context) as cloud:
        request = REQUEST.model_copy(update={"proximal_mu": 0.1})
        await cloud.run_edge_round(request, create_full_selector())
    assert cloud.sample_counts.keys() == {"node1"}
    assert released_member.close_error.reason == "unsupported"
