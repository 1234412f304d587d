"""Tests of the frozen built-in trunks for series and rows."""

import numpy as np
import pytest

from opl.protocol.schema import DataSchema
from opl.trainers.core.summary import MAX_FULL_SCATTER_WIDTH, SummaryAccumulator, solve_head
from opl.trainers.models.options import ModelSettings
from opl.trainers.models.source import create_initial_model, rebuild_initial_model
from opl.trainers.models.validation import validate_trunk
from opl.trainers.tree.segments import find_cut_points
from tests.trainers.models.factories import ENGINE, ROWS_SCHEMA, SERIES_SCHEMA


def create_default_trunk(schema, seed=0):
    return create_initial_model(ModelSettings(), schema, seed).trunk


def measure_accuracy(schema, samples, targets):
    """Solve a head from the first half of `samples`, and return its accuracy on the second."""
    features = ENGINE.create_extractor(create_default_trunk(schema))(samples.astype(np.float32))
    train_features, test_features = np.split(features, 2)
    train_targets, test_targets = np.split(targets, 2)
    accumulator = SummaryAccumulator(features.shape[1])
    for target in np.unique(targets):
        accumulator.add_samples(str(target), train_features[train_targets == target])
    summary = accumulator.build_summary()
    logits = solve_head(summary, tuple(summary.counts)).compute_logits(test_features)
    return np.mean(logits.argmax(axis=1) == test_targets)


@pytest.mark.parametrize(
    "shape", [(1,), (1100,), (1, 1), (4, 2), (33, 3), (512, 6), (40, 97), (8, 200), (16_384, 1)]
)
def test_features_are_finite_and_fit_a_full_scatter(shape):
    trunk = create_default_trunk(DataSchema(kind=("rows", "series")[len(shape) - 1], shape=shape))
    validate_trunk(trunk)
    assert trunk.architecture.width <= MAX_FULL_SCATTER_WIDTH
    signs = np.random.default_rng(0).choice([-1, 1], shape)
    batch = np.array([magnitude * signs for magnitude in (0, 1e-30, 1, 3e38)], np.float32)
    assert np.abs(ENGINE.create_extractor(trunk)(batch)).max() < 2000


def test_rows_learn_a_nonlinear_rule():
    rows = np.random.default_rng(0).normal(size=(600, 3))
    targets = (rows[:, 0] * rows[:, 1] > 0).astype(int)
    assert measure_accuracy(DataSchema(kind="rows", shape=(3,)), rows, targets) > 0.88


def test_rows_of_an_idle_machine_are_resolved_beside_a_running_one():
    targets = np.arange(160) % 4
    levels = np.array([0.001, 0.003, 1, 3])[targets]
    rows = levels[:, None] * np.random.default_rng(0).normal(1, 0.15, (160, 2))
    assert measure_accuracy(DataSchema(kind="rows", shape=(2,)), rows, targets) > 0.95


def test_series_learn_frequencies_at_amplitudes_a_thousand_times_apart():
    rng = np.random.default_rng(0)
    targets = np.arange(160) % 4
    angles = np.outer(np.array([0.5, 0.6])[targets % 2], np.arange(128)) + 6 * rng.random((160, 1))
    series = np.sin(angles) + 0.3 * rng.normal(size=angles.shape)
    series *= np.array([0.001, 1])[targets // 2, None]
    schema = DataSchema(kind="series", shape=(128, 1))
    assert measure_accuracy(schema, series[..., None], targets) > 0.95


@pytest.mark.parametrize(
    ("schema", "expected_digest"),
    [(SERIES_SCHEMA, "12a566d7039c26d5"), (ROWS_SCHEMA, "e9377405bcb1b81b")],
)
def test_default_trunk_is_frozen_and_determined_by_the_seed(schema, expected_digest):
    trunk = create_default_trunk(schema, seed=7)
    assert not trunk.architecture.blocks
    assert trunk.digest[:16] == expected_digest
    assert rebuild_initial_model(trunk.architecture, 7).trunk.digest == trunk.digest
    assert create_default_trunk(schema, seed=8).digest != trunk.digest
    assert len(find_cut_points(trunk)) == 1  # a tree keeps it whole
