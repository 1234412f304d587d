"""Joint steps with invalid gradients and slow neighbours, and their BatchNorm statistics."""

import asyncio
from functools import partial

import numpy as np
import pytest

from opl.trainers.core.serialization import pack_bfloat16, unpack_bfloat16
from opl.trainers.strategies.candidate import CandidateModel, CandidateProgress
from opl.trainers.strategies.joint_steps import JointStepRunner
from opl.trainers.strategies.peer_group import PeerGroup
from tests.system.protocol_client import build_test_model
from tests.trainers.strategies.fake_learner import FakeLearnerContext

LABELS = ["t-shirt", "trouser"]


def scale_gradient(factor, request, payload):
    if request.type != "gradient":
        return payload
    return pack_bfloat16(unpack_bfloat16(payload, len(payload) // 2) * np.float32(factor))


def truncate_gradient(request, payload):
    return payload[2:] if request.type == "gradient" else payload


async def test_huge_first_gradient_of_only_neighbour_is_dropped(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=5)
    neighbour = learner.add_neighbour(LABELS, tamper=partial(scale_gradient, 1e30))
    await learner.run_until_settled()
    assert "out of scale" in str(neighbour.close_error)


@pytest.mark.parametrize(
    ("tamper", "expected_cause"),
    [
        (partial(scale_gradient, np.nan), "not finite"),
        (partial(scale_gradient, 1e6), "out of scale"),
        (truncate_gradient, "wrong shape"),
    ],
)
async def test_invalid_gradient_is_dropped(tmp_path, tamper, expected_cause):
    learner = FakeLearnerContext(tmp_path, max_steps=10)
    healthy_neighbour = learner.add_neighbour(LABELS)
    faulty_neighbour = learner.add_neighbour(LABELS, start=100, tamper=tamper)
    await learner.run_until_settled()
    assert faulty_neighbour.close_error.reason == "fault"
    assert expected_cause in str(faulty_neighbour.close_error)
    assert healthy_neighbour.requests.count("gradient") == 10
    assert learner.evaluate_served_model(LABELS).accuracy > 0.9


async def test_steps_do_not_wait_for_slow_neighbour(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=50)
    fast_neighbour = learner.add_neighbour(LABELS)
    slow_neighbour = learner.add_neighbour(LABELS, start=100, delay=0.5)
    await learner.run_until_settled()
    assert fast_neighbour.requests.count("gradient") == 50
    assert 0 < slow_neighbour.requests.count("gradient") < 25


async def run_joint_steps(learner, step_count, on_last_step=lambda: None):
    """Take steps with all neighbours, and return the names of those still in session afterwards."""
    model = build_test_model(LABELS, "cnn", image_size=8)
    progress = CandidateProgress(origin="", blocks=model.trunk.architecture.block_names)
    candidate = CandidateModel(model, progress, learning_rate=1e-3)
    async with PeerGroup(learner) as peer_group:
        await peer_group.invite_holders(learner.get_holders())
        async with JointStepRunner(peer_group, candidate) as runner:
            await runner.run_steps(step_count, is_interrupted=lambda: False)
            on_last_step()
        return {member.holder.name for member in peer_group.members}


async def test_outstanding_gradient_is_collected_after_last_step(tmp_path, monkeypatch):
    learner = FakeLearnerContext(tmp_path)
    learner.add_neighbour(LABELS)
    slow_neighbour = learner.add_neighbour(LABELS, start=100)
    last_step_done = asyncio.Event()
    send_request = slow_neighbour.send_request

    async def send_after_last_step(request, payload):
        await last_step_done.wait()
        return await send_request(request, payload)

    monkeypatch.setattr(slow_neighbour, "send_request", send_after_last_step)
    assert slow_neighbour.name in await run_joint_steps(learner, 3, last_step_done.set)
    assert slow_neighbour.requests == ["gradient"]


async def test_session_with_unanswered_request_is_closed_after_timeout(tmp_path):
    learner = FakeLearnerContext(tmp_path)
    fast_neighbour = learner.add_neighbour(LABELS)
    stalled_neighbour = learner.add_neighbour(LABELS, start=100, delay=3600)
    assert await asyncio.wait_for(run_joint_steps(learner, 3), 60) == {fast_neighbour.name}
    assert stalled_neighbour.close_error is None


def test_batch_norm_statistics_are_pooled_over_neighbours():
    model = build_test_model(LABELS, "resnet26")
    architecture = model.trunk.architecture
    progress = CandidateProgress(origin="", blocks=architecture.block_names)
    candidate = CandidateModel(model, progress, learning_rate=1e-3)
    layout = candidate.layout
    mean_name, variance_name = architecture.statistics[0]
    updates = np.zeros((2, layout.size), np.float32)
    for update, batch_mean in zip(updates, (1, 5), strict=True):
        layout.create_views(update)[mean_name][:] = batch_mean
        layout.create_views(update)[variance_name][:] = 2
    for _ in range(30):
        candidate.apply_gradients([(1, update) for update in updates])
    views = layout.create_views(
        unpack_bfloat16(candidate.serialize_weights("bfloat16"), layout.size)
    )
    assert views[mean_name][0] == pytest.approx(3, rel=0.01)
    assert views[variance_name][0] == pytest.approx(2 + 4, rel=0.01)  # within plus between batches
