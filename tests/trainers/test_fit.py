"""Tests of local training with `Practice` and `Fit`."""

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.optimisers import Adam, Sgd
from opl.trainers.engines.planner import estimate_training_memory
from opl.trainers.fit import Fit, Practice, PrefixCache
from tests.trainers.engines.graphs import (
    ENGINE,
    LARGE_MEMORY_LIMIT_BYTES,
    assert_close,
    create_builtin_model,
)


class ColourChannelSamples:
    """Noisy images that are brighter in the channel of their label. Records the rows read."""

    def __init__(self, sample_count, labels=("a", "b", "c")):
        rows = np.arange(sample_count)
        self.labels = labels
        self.targets = rows % 3
        self.keys = rows + 100
        self.images = np.random.default_rng(0).integers(0, 180, (sample_count, 8, 8, 3), np.uint8)
        self.images[rows, :, :, self.targets] += 70
        self.rows_read = []

    def read_batch(self, rows):
        self.rows_read += rows.tolist()
        return self.images[rows]


def create_practice(
    model, samples, first_block_index=0, *, augment=False, memory_bytes=LARGE_MEMORY_LIMIT_BYTES
):
    return Practice(
        ENGINE,
        model,
        model.trunk.architecture.block_names[first_block_index:],
        samples,
        shared_statistics=False,
        memory=memory_bytes,
        augment=augment,
        rng=np.random.default_rng(0),
    )


def compute_logits(model, images):
    return model.head.compute_logits(ENGINE.create_extractor(model.trunk)(images))


def get_statistic_names(model):
    return {name for pair in model.trunk.architecture.statistics for name in pair}


@pytest.mark.parametrize(
    ("model_name", "first_block_index"), [("cnn", 0), ("cnn", 2), ("resnet26", 0)]
)
def test_training_converges_and_changes_only_selected_blocks(model_name, first_block_index):
    model = create_builtin_model(model_name, 8)
    samples = ColourChannelSamples(48)
    fit = Fit(create_practice(model, samples, first_block_index, augment=True), Adam(3e-3), 16)
    losses = [fit.step() for _ in range(60)]
    trained = fit.model()
    assert losses[-1] < losses[0] / 4
    assert np.mean(compute_logits(trained, samples.images).argmax(1) == samples.targets) > 0.95
    changed_names = {
        name for name, value in model.weights.items() if (trained.weights[name] != value).any()
    }
    blocks = model.trunk.architecture.block_names[first_block_index:]
    assert changed_names == {*model.get_trained_weight_names(blocks), *get_statistic_names(model)}


def test_step_applies_gradient_and_updates_running_statistics():
    model = create_builtin_model("resnet26", 8)
    samples = ColourChannelSamples(6)
    result = create_practice(model, samples).gradient({}, np.arange(6))
    fit = Fit(create_practice(model, samples), Sgd(0.1), 32)
    assert fit.step() == pytest.approx(result.loss, rel=1e-4)
    snapshot = fit.model()
    fit.step()  # must not change the snapshot
    expected = {}
    for name, gradient in result.gradients.items():
        expected[name] = model.weights[name] - 0.1 * gradient
    for name, measured in result.statistics.items():
        expected[name] = 0.9 * model.weights[name] + 0.1 * measured
    assert_close({name: snapshot.weights[name] for name in expected}, expected, 1e-2)


def test_each_epoch_reads_every_sample_once_in_full_batches():
    samples = ColourChannelSamples(10)
    fit = Fit(create_practice(create_builtin_model("cnn", 8), samples), Sgd(0.01), 4)
    for _ in range(5):
        fit.step()
    assert fit.steps_per_epoch == 3
    first_epoch, second_epoch = samples.rows_read[:10], samples.rows_read[10:]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(10))
    assert first_epoch != second_epoch


def test_labels_are_matched_by_name():
    model = create_builtin_model("cnn", 8)
    rows = np.arange(9)
    reordered = ColourChannelSamples(9, ("c", "a", "b", "unused"))
    reordered.targets = (reordered.targets + 1) % 3
    expected = create_practice(model, ColourChannelSamples(9)).gradient({}, rows).gradients
    assert_close(create_practice(model, reordered).gradient({}, rows).gradients, expected)


def test_label_missing_from_head_is_rejected():
    samples = ColourChannelSamples(9, ("a", "b", "zebra"))
    with pytest.raises(InvalidInputError, match="no label 'zebra'"):
        create_practice(create_builtin_model("cnn", 8), samples)


def test_empty_training_data_is_rejected():
    practice = create_practice(create_builtin_model("cnn", 8), ColourChannelSamples(0))
    with pytest.raises(InvalidInputError, match="no samples"):
        Fit(practice, Sgd(0.1), 4)


@pytest.mark.parametrize("augment", [False, True])
def test_batch_varies_only_with_augmentation(augment):
    model = create_builtin_model("cnn", 8)
    practice = create_practice(model, ColourChannelSamples(9), augment=augment)
    first_loss, second_loss = (practice.gradient({}, np.arange(9)).loss for _ in range(2))
    assert (first_loss != second_loss) == augment


def test_frozen_prefix_runs_once_per_sample_key():
    model = create_builtin_model("cnn", 8)
    samples = ColourChannelSamples(9)
    practice = create_practice(model, samples, first_block_index=2)
    practice.gradient({}, np.arange(5))
    rows = np.array([7, 1, 4, 6])
    actual = practice.gradient({}, rows)
    assert samples.rows_read == [0, 1, 2, 3, 4, 7, 6]
    uncached_practice = create_practice(model, ColourChannelSamples(9), first_block_index=2)
    assert_close(actual.gradients, uncached_practice.gradient({}, rows).gradients)
    samples.keys[1] = 999
    practice.gradient({}, np.array([0, 1]))
    assert samples.rows_read[7:] == [1]


def test_prefix_cache_respects_size_limit():
    outputs = np.arange(4000, dtype=np.float32).reshape(4, 1000)
    cache = PrefixCache(10_000)  # fits two rows of `outputs`
    computed_keys = []

    def assert_cache_returns_outputs(*keys):
        def compute_outputs(indices):
            missing_keys = [keys[index] for index in indices]
            computed_keys.extend(missing_keys)
            return (outputs[missing_keys],)

        (actual,) = cache.get_or_compute(np.array(keys), compute_outputs)
        np.testing.assert_array_equal(actual, outputs[list(keys)])

    assert_cache_returns_outputs(0, 0, 1, 2)
    assert_cache_returns_outputs(3, 2, 1, 0)
    assert computed_keys == [0, 0, 1, 2, 3, 2]


def test_batch_norm_uses_running_statistics_when_memory_splits_the_batch():
    model = create_builtin_model("resnet26", 32)
    architecture = model.trunk.architecture
    samples = ColourChannelSamples(16)
    samples.images = samples.images.repeat(4, 1).repeat(4, 2)
    untrained = model.with_weights(
        {mean_name: 0 * model.weights[mean_name] for mean_name, _ in architecture.statistics}
    )
    low_memory_bytes = estimate_training_memory(model, architecture.block_names, 3)
    with pytest.raises(InvalidInputError, match="untrained BatchNorm needs 8 samples"):
        Fit(create_practice(untrained, samples, memory_bytes=low_memory_bytes), Sgd(0.01), 16)

    fit = Fit(create_practice(untrained, samples), Sgd(0), 16)
    fit.step()
    measured = fit.model()
    fit = Fit(create_practice(measured, samples, memory_bytes=low_memory_bytes), Sgd(1e-4), 16)
    logits = compute_logits(measured, samples.images)
    inference_losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(16), samples.targets]
    assert fit.step() == pytest.approx(inference_losses.mean(), rel=1e-4)
    assert fit.step() < inference_losses.mean()
    final_weights = fit.model().weights
    for name in get_statistic_names(model):
        np.testing.assert_array_equal(final_weights[name], measured.weights[name])
