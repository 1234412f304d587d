"""The summaries that a learner keeps, and the heads that it solves from them."""

import numpy as np
import pytest

from opl.daemon.config.settings import StorageSettings
from opl.trainers.core.serialization import pack_arrays, unpack_arrays
from opl.trainers.strategies.registry import create_strategy
from tests import fashion_mnist
from tests.system.protocol_client import build_test_model
from tests.trainers.strategies.fake_learner import LABEL_PAIRS, FakeLearnerContext


async def test_solved_head_is_independent_of_encounter_order(tmp_path):
    normalised_weights = []
    for name, pairs in (("forward", LABEL_PAIRS), ("reverse", LABEL_PAIRS[::-1])):
        (tmp_path / name).mkdir()
        learner = FakeLearnerContext(tmp_path / name, max_steps=0)
        for labels in pairs:
            learner.neighbours.clear()
            learner.add_neighbour(labels, start=100 * LABEL_PAIRS.index(labels))
            await learner.run_until_settled()
        weight = learner.store.load_model(learner.store.get_served_model()).head.weight
        normalised_weights.append(weight / np.abs(weight).max())
        assert min(learner.evaluate_served_model(fashion_mnist.LABELS).accuracies.values()) > 0.6
    np.testing.assert_allclose(*normalised_weights, atol=1e-3)


async def test_label_is_kept_when_its_summary_is_damaged(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    learner.add_neighbour(["trouser", "coat"])
    await learner.run_until_settled()
    for blob_path in (tmp_path / "blobs").iterdir():
        if b"scatter" in blob_path.read_bytes():
            blob_path.write_bytes(b"corrupt")
    learner.neighbours.clear()
    learner.add_neighbour(["dress", "t-shirt"], count=200)
    await learner.run_until_settled()
    metrics = learner.evaluate_served_model(["trouser", "coat", "dress", "t-shirt"])
    assert min(metrics.accuracies.values()) > 0.6


async def test_withdrawal_keeps_the_labels_of_a_served_trunk_that_is_being_replaced(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    holder = learner.add_neighbour(["trouser", "coat"])
    learner.add_neighbour(["dress", "t-shirt"])
    await learner.run_until_settled()
    served = learner.store.get_served_model()
    learner.neighbours.pop()  # without its summary, no other trunk can be served
    new_model = learner.store.save_initial_model("", build_test_model((), "cnn", image_size=12))
    learner.strategy = create_strategy(learner, new_model)
    await learner.run_until_settled()

    holder.catalog = learner.add_neighbour(["trouser", "coat"], count=40).catalog
    learner.neighbours.pop()
    holder.delay = 0.6  # so that a head can be solved while a fetch is running
    await learner.run_until_settled()
    assert learner.store.get_served_model().samples < served.samples
    kept_models = learner.store.list_kept_models()
    assert {(model.trunk, model.labels) for model in kept_models} == {(served.trunk, served.labels)}


async def test_out_of_scale_summary_is_dropped_and_recorded(tmp_path):
    def inflate_arrays(request, payload):
        if not payload:
            return payload
        arrays = unpack_arrays(payload)
        return pack_arrays({name: arrays[name] * 1e6 for name in ("means", "scatter")})

    learner = FakeLearnerContext(tmp_path, max_steps=0)
    learner.add_neighbour(["t-shirt", "trouser"])
    learner.add_neighbour(["coat", "trouser"], tamper=inflate_arrays)
    await learner.run_until_settled()
    assert learner.store.get_served_model().labels == ("t-shirt", "trouser")
    assert any("out of scale" in event["detail"] for event in learner.store.get_history(10))


@pytest.mark.parametrize(
    ("external_ids", "expected_ids"), [((), {"node3"}), (("node1",), {"node1", "node3"})]
)
async def test_quota_evicts_absent_summaries_except_external(tmp_path, external_ids, expected_ids):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    learner.store.quotas = StorageSettings().model_copy(update={"summaries": 0})
    learner.restart_strategy(external_holder_ids=external_ids)
    for index in range(3):
        learner.neighbours.clear()
        learner.add_neighbour(["coat", "trouser"], count=20, start=20 * index)
        await learner.run_until_settled()
    trunk = learner.store.get_served_model().trunk
    assert learner.store.get_summary_sources(trunk).keys() == expected_ids
