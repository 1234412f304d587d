"""A server's model is served only if it passes the node's own promotion check."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from opl.daemon.federation.adoption import ModelAdopter
from opl.daemon.runtime.concurrency import cancel_tasks
from opl.protocol.errors import UnavailableError
from opl.trainers.core.model import Head, Model
from opl.trainers.strategies.registry import create_strategy
from tests.trainers.strategies.fake_learner import FakeLearnerContext

LABELS = ("coat", "dress", "trouser")


def create_learner(directory):
    directory.mkdir()
    return FakeLearnerContext(directory, max_steps=0)


@asynccontextmanager
async def run_adopter(learner):
    """Yield a running adopter, and a semaphore that is released when it queues a check."""
    check_queued = asyncio.Semaphore(0)
    adopter = ModelAdopter(learner, check_queued.release)
    initial_model = learner.store.get_initial_model().stored_model
    learner.strategy = create_strategy(learner, initial_model, lambda: [adopter.update_queue])
    task = asyncio.create_task(adopter.run())
    try:
        yield adopter, check_queued
    finally:
        await cancel_tasks([task])


async def test_only_better_model_is_served_and_its_remote_labels_persist(tmp_path):
    server = create_learner(tmp_path / "server")
    server.add_neighbour(LABELS, 200, 100)
    await server.run_until_settled()
    server_model = server.store.load_model(server.store.get_served_model())
    trunk, head = server_model.trunk, server_model.head
    means = dict(zip(head.labels, head.bounds.centres, strict=True))
    node = create_learner(tmp_path / "node")
    node.add_neighbour(LABELS[:2], 100)

    async with run_adopter(node) as (adopter, check_queued):
        await node.run_until_settled()
        local_model = node.store.get_served_model()

        adopter.offer_model(Model(trunk, Head(LABELS, -head.weight, -head.bias)), "worse", means)
        await asyncio.wait_for(check_queued.acquire(), 10)
        await node.run_until_settled()
        assert node.store.get_served_model() == local_model
        assert "no better" in node.store.get_history(1)[0]["detail"]

        better_model = Model(trunk, Head(head.labels, head.weight, head.bias))
        adopter.offer_model(better_model, "better", means)
        await asyncio.wait_for(check_queued.acquire(), 10)
        await node.run_until_settled()
        assert node.store.get_served_model().labels == LABELS

        node.add_neighbour(["t-shirt"], 100)
        await node.run_until_settled()
    assert set(node.store.get_served_model().labels) == {*LABELS, "t-shirt"}
    assert node.evaluate_served_model(["trouser"]).accuracy > 0.7


async def test_failed_check_is_recorded_and_next_offer_is_queued(tmp_path):
    node = create_learner(tmp_path / "node")
    initial_model = node.store.get_initial_model().stored_model
    model = node.store.load_model(initial_model)

    def raise_unavailable():
        raise UnavailableError("the board is hot", "hot")

    promoter = SimpleNamespace(
        summary_fetcher=SimpleNamespace(pending_holders=()),
        freeze_reason="",
        initial_model=initial_model,
        create_peer_group=raise_unavailable,
    )
    async with run_adopter(node) as (adopter, check_queued):
        adopter.offer_model(model, "first", {"coat": None})
        await asyncio.wait_for(check_queued.acquire(), 10)
        assert await adopter.update_queue.run_if_due(promoter)
        adopter.offer_model(model, "second", {"coat": None})
        await asyncio.wait_for(check_queued.acquire(), 10)
    detail = node.store.get_history(1)[0]["detail"]
    assert detail == "cannot check the federation's model: the board is hot"
