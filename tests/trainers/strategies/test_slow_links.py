"""How a learner adapts to slow links and short contacts."""

import asyncio

from opl.trainers.strategies.interface import DataHolder, LinkEstimate
from opl.trainers.strategies.summary_fetcher import SummaryFetcher
from tests import fashion_mnist
from tests.trainers.strategies.fake_learner import FakeLearnerContext

RADIO_LINK = LinkEstimate(bytes_per_second=8000, is_radio=True)


def get_summary_ranks(learner):
    sources = learner.store.get_summary_sources(learner.store.get_served_model().trunk)
    return [source.rank for source in sources.values()]


async def test_radio_link_carries_compact_summaries_and_no_gradients(tmp_path):
    # At the full image size, a full summary is too large for the radio.
    learner = FakeLearnerContext(tmp_path, image_size=None)
    neighbours = [
        learner.add_neighbour(labels, link_estimate=RADIO_LINK)
        for labels in (fashion_mnist.LABELS[:2], fashion_mnist.LABELS[2:])
    ]
    assert "needs a faster link" in (await learner.run_until_settled()).activity
    for neighbour in neighbours:
        assert neighbour.transferred_bytes <= 6 * RADIO_LINK.bytes_per_second
        assert "gradient" not in neighbour.requests
    compact_accuracy = learner.evaluate_served_model(fashion_mnist.LABELS).accuracy

    learner.set_options(max_steps=0)
    for neighbour in neighbours:
        neighbour.link_estimate = LinkEstimate()
    await learner.run_until_settled()
    assert get_summary_ranks(learner) == [None, None]
    assert compact_accuracy > learner.evaluate_served_model(fashion_mnist.LABELS).accuracy - 0.03


async def test_short_contact_gets_compact_summary_first(tmp_path):
    learner = FakeLearnerContext(tmp_path, image_size=None, max_steps=0)
    short_link = LinkEstimate(bytes_per_second=1e6, seconds_left=0.3)
    learner.add_neighbour(fashion_mnist.LABELS[:2], link_estimate=short_link)
    assert (await learner.run_until_settled()).timeout_seconds == 0.3
    assert get_summary_ranks(learner)[0] > 0


async def test_slow_link_uses_int8_and_larger_batches(tmp_path):
    batches = []

    def record_batch(request, payload):
        if request.type == "gradient":
            batches.append((request.precision, request.batch))
        return payload

    learner = FakeLearnerContext(tmp_path, max_steps=6)
    slow_link = LinkEstimate(bytes_per_second=1e6)
    learner.add_neighbour(fashion_mnist.LABELS[:2], link_estimate=slow_link, tamper=record_batch)
    await learner.run_until_settled()
    assert batches[0] == ("int8", 64)
    assert batches[-1] == ("int8", 256)


async def test_stalled_summary_does_not_block_other_holders(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    stalled_neighbour = learner.add_neighbour(["coat"], delay=3600)
    await learner.strategy.run_iteration()
    learner.add_neighbour(["trouser", "dress"])
    while learner.store.get_served_model() is None:
        await asyncio.wait_for(learner.strategy.run_iteration(), 100)
    assert learner.store.get_served_model().labels == ("dress", "trouser")
    assert stalled_neighbour.requests == ["summarise"]
    await learner.strategy.close()


def test_fetcher_prefers_new_labels_and_selects_one_radio_holder(tmp_path):
    def create_holder(name, labels, link_estimate=RADIO_LINK):
        counts = dict.fromkeys(labels, 100)
        return DataHolder(name, name, name, counts, "1", True, link_estimate=link_estimate)

    due_holders = [
        create_holder("known_label", "a"),
        create_holder("one_new_label", "b"),
        create_holder("two_new_labels", "bc"),
        create_holder("ip_link", "a", LinkEstimate()),
    ]
    fetcher = SummaryFetcher(FakeLearnerContext(tmp_path))
    selected_holders = fetcher.select_next_holders(due_holders, {"a": 1000})
    assert [holder.id for holder in selected_holders] == ["two_new_labels", "ip_link"]
