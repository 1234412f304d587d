"""Which models are promoted, and how they are calibrated."""

from dataclasses import replace

import numpy as np
import pytest

from opl.protocol.errors import StorageError
from opl.trainers.core.serialization import pack_arrays, unpack_arrays
from opl.trainers.strategies.interface import Promotion
from tests import fashion_mnist
from tests.trainers.strategies.fake_learner import FakeLearnerContext

LABELS = ["trouser", "coat"]


async def grow_dataset(tmp_path, learner):
    """Give the only neighbour 100 samples of each label, and let the learner settle."""
    fashion_mnist.write_npz(tmp_path / "1.npz", LABELS, 100)
    list(learner.neighbours[0].catalog.scan_files())
    await learner.run_until_settled()


def promote_as_trained(learner, logit_scale):
    """Serve a multiple of the served head, as if it had been trained."""
    served = learner.store.get_served_model()
    model = learner.store.load_model(served)
    provenance = replace(served.provenance, fingerprint="", is_solved=False)
    model = replace(model, head=model.head.scale_logits(logit_scale))
    promotion = Promotion(model, "trained", {}, {}, served.samples, provenance)
    learner.store.promote_model(promotion, served.origin)


def count_rejected_noise_images(learner):
    """Return how many of 20 random images the served model marks as unknown."""
    images = np.random.default_rng(0).integers(0, 256, (20, 28, 28, 1), np.uint8)
    predictions = learner.load_served_classifier().classify_batch(images)
    return sum(prediction["unknown"] for prediction in predictions)


async def test_worse_candidate_is_not_promoted(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=20, rate=1e-7)
    neighbour = learner.add_neighbour(fashion_mnist.LABELS, count=100)
    await learner.run_until_settled()
    assert neighbour.requests.count("gradient") == 20
    assert learner.list_promotion_reasons() == ["head solved from 1 summary"]


async def test_head_from_many_more_samples_is_promoted_without_score_gain(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    for index in range(4):
        learner.add_neighbour(LABELS, count=60, start=60 * index)
        await learner.run_until_settled()
        assert f"from {index + 1} summar" in learner.store.get_served_version().reason


@pytest.mark.parametrize("initial_count", [14, 20])
async def test_trunk_trained_on_few_samples_gets_limits_when_data_grows(tmp_path, initial_count):
    learner = FakeLearnerContext(tmp_path, image_size=28, max_steps=20)
    learner.add_neighbour(LABELS, initial_count)
    await learner.run_until_settled()
    await grow_dataset(tmp_path, learner)
    assert count_rejected_noise_images(learner) >= 15


async def test_trained_head_is_recalibrated_when_solved_head_loses(tmp_path):
    def swap_means(request, payload):
        if request.type != "summarise":
            return payload
        arrays = unpack_arrays(payload)
        return pack_arrays({**arrays, "means": arrays["means"][::-1]})

    learner = FakeLearnerContext(tmp_path, image_size=28, max_steps=0)
    neighbour = learner.add_neighbour(LABELS, count=14)
    await learner.run_until_settled()
    promote_as_trained(learner, logit_scale=1)
    neighbour.tamper = swap_means
    await grow_dataset(tmp_path, learner)
    version = learner.store.get_served_version()
    assert (version.reason, version.accuracies.keys()) == ("trained", set(LABELS))
    assert learner.evaluate_served_model(LABELS).accuracy > 0.9
    assert count_rejected_noise_images(learner) >= 15


@pytest.mark.parametrize("initial_count", [100, 97])
async def test_holder_that_missed_check_is_asked_for_limits_later(tmp_path, initial_count):
    def start_refusing(request, payload):
        learner.refusing_names = {neighbour.name}
        return payload

    learner = FakeLearnerContext(tmp_path, image_size=28, max_steps=0)
    neighbour = learner.add_neighbour(LABELS, initial_count, tamper=start_refusing)
    await learner.run_until_settled()
    assert neighbour.requests == ["summarise"]
    learner.refusing_names = set()
    neighbour.tamper = None
    await grow_dataset(tmp_path, learner)
    assert count_rejected_noise_images(learner) >= 15
    assert learner.store.get_served_version().accuracies.keys() == set(LABELS)


@pytest.mark.parametrize(
    ("max_steps", "expected_reason"),
    [(0, "head solved from 2 summaries"), (60, "trained for 60 joint steps")],
)
async def test_restored_backup_does_not_repeat_check(tmp_path, max_steps, expected_reason):
    learner = FakeLearnerContext(tmp_path, image_size=12, max_steps=max_steps)
    local_holder = learner.add_local_data(LABELS, start=100)
    neighbour = learner.add_neighbour(["dress"], start=160)
    await learner.run_until_settled()
    served_version = learner.store.get_served_version()
    assert served_version.reason == expected_reason
    learner.neighbours.remove(neighbour)
    local_holder.requests.clear()

    learner.restore_database_backup()
    await learner.run_until_settled()
    assert learner.store.get_served_version() == served_version
    assert local_holder.requests == []


async def test_head_is_solved_again_after_failed_promotion(tmp_path, monkeypatch):
    def fail_promotion(promotion, origin):
        raise StorageError("the disk is full")

    learner = FakeLearnerContext(tmp_path, max_steps=0)
    learner.add_neighbour(LABELS)
    await learner.run_until_settled()
    learner.add_neighbour(LABELS, start=60)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(learner.store, "promote_model", fail_promotion)
        await learner.run_until_settled()
    learner.restart_strategy()
    await learner.run_until_settled()
    assert learner.store.get_served_version().reason == "head solved from 2 summaries"


async def test_head_that_differs_only_in_calibration_is_not_promoted(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    learner.add_neighbour(LABELS)
    await learner.run_until_settled()
    # The check tries a limited range of scales, so the same head scores lower at this one.
    promote_as_trained(learner, logit_scale=1e-3)
    learner.restart_strategy()
    await learner.run_until_settled()
    assert learner.store.get_served_version().reason == "trained"
