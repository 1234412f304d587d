"""Tests of the built-in models."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from opl.trainers.models.options import BUILTIN_MODELS
from opl.trainers.models.validation import validate_trunk
from tests.trainers.models.factories import (
    AUDIO_SCHEMA,
    ENGINE,
    IMAGE_SCHEMA,
    ROWS_SCHEMA,
    SERIES_SCHEMA,
    TEXT_SCHEMA,
    count_trainable_parameters,
)

SCHEMA_BY_KIND = {
    schema.kind: schema for schema in (IMAGE_SCHEMA, AUDIO_SCHEMA, SERIES_SCHEMA, ROWS_SCHEMA)
}
SIDE_LENGTHS = st.integers(1, 300)


def assert_trunk_computes_features(trunk):
    validate_trunk(trunk)
    features = ENGINE.create_extractor(trunk)(create_probe_batch(trunk.architecture.recipe, 2))
    assert features.shape == (2, trunk.architecture.width)
    assert not np.allclose(*features)


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, kinds in BUILTIN_MODELS.items() for kind in kinds]
)
def test_model_runs_on_each_supported_data_kind(name, kind):
    assert_trunk_computes_features(build_builtin_trunk(name, SCHEMA_BY_KIND[kind], seed=0))


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.sampled_from(["cnn", "resnet26"]), SIDE_LENGTHS, SIDE_LENGTHS, st.sampled_from([1, 3]))
def test_feature_width_is_bounded_for_any_image_size(name, height, width, channels):
    trunk = build_builtin_trunk(
        name, DataSchema(kind="image", shape=(height, width, channels)), seed=0
    )
    assert_trunk_computes_features(trunk)
    assert trunk.architecture.width <= 1024


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.sampled_from(["cnn", "cnn1d"]), SIDE_LENGTHS, st.integers(1, 64))
def test_feature_width_is_bounded_for_any_spectrogram_size(name, frames, bands):
    trunk = build_builtin_trunk(
        name, DataSchema(kind="audio", shape=(frames, bands), sample_rate=8000), seed=0
    )
    assert_trunk_computes_features(trunk)
    assert trunk.architecture.width <= 1024


@pytest.mark.parametrize(
    ("name", "expected_count"), [("resnet26", 366_288), ("mobilenetv2", 2_223_872)]
)
def test_parameter_count_matches_published_architecture(name, expected_count):
    trunk = build_builtin_trunk(name, IMAGE_SCHEMA, seed=0)
    assert count_trainable_parameters(trunk) == expected_count


def test_trunk_bytes_are_stable_across_platforms_and_releases():
    """Nodes that build a trunk independently must get equal bytes, or they must transfer it."""
    trunk = build_builtin_trunk("cnn", IMAGE_SCHEMA, seed=7)
    content = trunk.graph + b"".join(value.tobytes() for value in trunk.weights.values())
    assert hashlib.sha256(content).hexdigest()[:16] == "63668fbfd55f24a1"
    reseeded = build_builtin_trunk("cnn", IMAGE_SCHEMA, seed=8)
    assert not np.array_equal(reseeded.weights["conv1.weight"], trunk.weights["conv1.weight"])


def test_column_scaling_is_applied_without_changing_graph():
    unscaled = build_builtin_trunk("mlp", ROWS_SCHEMA, seed=0)
    scales = {"centre": (10, 20, 30, 40), "spread": (2, 2, 2, 0)}
    scaled = build_builtin_trunk("mlp", ROWS_SCHEMA.model_copy(update=scales), seed=0)
    assert scaled.graph == unscaled.graph
    rows = create_probe_batch(unscaled.architecture.recipe, 3)
    raw_rows = (rows * (2, 2, 2, 1) + scales["centre"]).astype(np.float32)
    assert np.allclose(
        ENGINE.create_extractor(scaled)(raw_rows),
        ENGINE.create_extractor(unscaled)(rows),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("name", "schema", "advice"),
    [("vgg16", AUDIO_SCHEMA, "use cnn or cnn1d"), ("mlp", TEXT_SCHEMA, "use hf:")],
)
def test_error_for_unsupported_data_kind_lists_alternatives(name, schema, advice):
    with pytest.raises(InvalidInputError, match=advice):
        build_builtin_trunk(name, schema, seed=0)
