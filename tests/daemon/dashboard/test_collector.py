"""The review queue's files and quotas."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import build_settings
from opl.daemon.dashboard.review import collector as collector_module
from opl.daemon.dashboard.review.collector import QueueCollector
from opl.daemon.dashboard.review.store import WriteBudget
from opl.daemon.monitors.capture_hub import EncodedSample, Observation
from opl.protocol.limits import MEBIBYTE
from opl.trainers.data.inventory import Inventory

SAMPLE_BYTES = 100_000  # ten fit a quota of 1 MiB
SURE_SCORES = {"cat": 1.0}


@pytest.fixture
def service(tmp_path):
    """The parts of a node that a collector reads."""
    node = SimpleNamespace(
        learner_context=SimpleNamespace(get_holders=list),
        dataset_monitor=SimpleNamespace(inventory=Inventory(labels={"cat": 50})),
    )
    return SimpleNamespace(
        directory=NodeDirectory(tmp_path),
        settings=build_settings({"dashboard.queue_mb": 1}),
        served_model=SimpleNamespace(version=None),
        node=node,
    )


async def offer_samples(collector, count, scores=None):
    """Offer `count` unrelated samples, and return how many of them were fetched."""
    rng, fetched = np.random.default_rng(time.time_ns()), []

    async def fetch_sample():
        fetched.append(EncodedSample(rng.bytes(SAMPLE_BYTES), "jpg"))
        return fetched[-1]

    for _ in range(count):
        observation = Observation(
            source="gate",
            kind="image",
            time=time.time(),
            is_active=True,
            prediction=None,
            scores=scores or {},
            box=None,
            boxes=[],
            size=None,
            features=rng.normal(size=512),
            feature_space="trunk",
            fetch_sample=fetch_sample,
        )
        await collector.offer_observation(observation)
    return len(fetched)


def list_files(service):
    return sorted(service.directory.queue_path.iterdir())


def measure_disk_bytes(service):
    return sum(path.stat().st_size for path in list_files(service))


async def test_queue_stays_within_its_quota_and_writes_one_quota_a_day(service):
    current_time = 0
    collector = QueueCollector(service, WriteBudget(lambda: current_time))
    assert await offer_samples(collector, 30, SURE_SCORES) == 10
    first_files = list_files(service)
    assert await offer_samples(collector, 30) == 0

    current_time = 86_400 / 2
    assert await offer_samples(collector, 30, SURE_SCORES) == 0  # no better than those queued
    assert await offer_samples(collector, 30) == 5
    assert len(set(list_files(service)) - set(first_files)) == 5
    assert collector.queued_count == 10
    assert measure_disk_bytes(service) <= MEBIBYTE

    await collector.mark_reviewed(dict.fromkeys(await collector.list_sample_ids()))
    assert await offer_samples(collector, 30) == 10
    assert measure_disk_bytes(service) <= MEBIBYTE

    service.settings = build_settings({"dashboard.queue_mb": 0})
    assert await offer_samples(collector, 1) == 0
    assert list_files(service) == []


async def test_queue_holds_a_limited_number_of_samples(service, monkeypatch):
    monkeypatch.setattr(collector_module, "MAX_QUEUED_SAMPLES", 3)
    collector = QueueCollector(service)
    await offer_samples(collector, 4, SURE_SCORES)
    await offer_samples(collector, 4)
    assert (collector.admitted_count, len(list_files(service))) == (6, 3)


async def test_restart_keeps_the_queue_and_drops_damaged_and_reviewed_files(service):
    collector = QueueCollector(service)
    await offer_samples(collector, 6)
    empty, no_features, truncated, reviewed, restored, intact = list_files(service)
    assert intact.stat().st_mode & 0o077 == 0
    expected_content = await collector.read_content(restored.stem)
    await collector.mark_reviewed({reviewed.stem: "cat", restored.stem: None})
    await collector.restore_samples([restored.stem])
    for path, size_bytes in ((empty, 0), (no_features, 600), (truncated, 5000)):
        path.write_bytes(path.read_bytes()[:size_bytes])

    restarted = QueueCollector(service)
    assert await restarted.read_content(truncated.stem) is None
    assert await restarted.read_content(restored.stem) == expected_content
    assert list_files(service) == [restored, intact]
    assert len((await restarted.create_batch()).groups) == 2
