"""A server's arrays and config are accepted only if they fit, and are returned in its format."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.daemon.config.settings_file import build_settings
from opl.daemon.federation.arrays import (
    arrays_to_model,
    compute_weighted_mean,
    model_to_arrays,
    pair_means_with_counts,
)
from opl.daemon.federation.round_config import RoundConfig, build_model_config
from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Head, Model
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.recipes import apply_pixel_range

LABELS = ("dog", "cat", "fox")
IMAGE_SCHEMA = DataSchema(kind="image", shape=(8, 8, 3))


def build_table_schema(*columns, centre=(1.0, 2.0)):
    return DataSchema(kind="rows", shape=(2,), columns=columns, centre=centre, spread=(3.0, 4.0))


@cache
def build_model(name, schema=IMAGE_SCHEMA, seed=0):
    trunk = build_builtin_trunk(name, schema, seed)
    return Model(trunk, Head.create_empty(trunk.architecture.width).with_labels(LABELS))


def get_all_arrays(model):
    return model_to_arrays(model, model.trunk.architecture.block_names)


def receive_model(base_model, arrays, config, extra_settings=None):
    changes = {"model.source": base_model.trunk.architecture.name, **(extra_settings or {})}
    round_config = RoundConfig.from_flower_config(config)
    return round_config.build_server_model(base_model, arrays, build_settings(changes))


def test_arrays_have_order_and_shapes_of_state_dict():
    model = build_model("resnet26")
    names = list(get_all_arrays(model))
    prefix = names[1].removesuffix("weight")
    suffixes = ("weight", "bias", "running_mean", "running_var")
    assert names[1:5] == [prefix + suffix for suffix in suffixes]
    assert names[-2:] == ["head.weight", "head.bias"]
    assert len(names) == len(set(names)) == len(model.weights) - 2
    assert get_all_arrays(build_model("vgg16"))["stage1.norm1.weight"].shape == (32,)


@pytest.mark.parametrize("model_name", ["cnn", "vgg16", "resnet26"])
@pytest.mark.parametrize("is_numbered", [False, True])
def test_server_arrays_round_trip_through_model(model_name, is_numbered):
    server_model = build_model(model_name, seed=1)
    arrays = {}
    for name, values in get_all_arrays(server_model).items():
        arrays[name] = values.astype(np.float64)
        if name.endswith("running_var"):
            arrays[name.replace("running_var", "num_batches_tracked")] = np.array(7)
    if is_numbered:
        arrays = {str(index): values for index, values in enumerate(arrays.values())}
    received = arrays_to_model(build_model(model_name), LABELS, arrays)
    assert received.model.trunk.digest == server_model.trunk.digest
    returned_arrays = received.to_server_arrays(received.model)
    assert list(returned_arrays) == list(arrays)
    assert all(np.array_equal(returned_arrays[name], arrays[name]) for name in arrays)


def test_negative_variance_is_clipped_to_zero():
    model = build_model("resnet26")
    arrays = get_all_arrays(model)
    _, variance_name = model.trunk.architecture.statistics[0]
    arrays[variance_name] = -arrays[variance_name]
    received = arrays_to_model(model, LABELS, arrays)
    assert not received.model.weights[variance_name].any()


@pytest.mark.parametrize(
    ("array_changes", "config", "expected_message"),
    [
        ({"conv2.bias": None}, {}, "no array `conv2.bias`"),
        ({"conv2.bias": None, "conv2.weight": None}, {}, "no array `conv2.weight`"),
        ({"fc.weight": np.zeros(3)}, {}, "has no array `fc.weight`"),
        ({"conv1.weight": np.zeros((32, 1, 3, 3))}, {}, "is 32×1×3×3, but .* is 32×3×3×3"),
        ({}, {"labels": ["a", "b"]}, "2×64 for 2 labels"),
        ({}, {"labels": []}, "federation.labels is not set"),
        ({}, {"labels": "Cat,dog,cat "}, "no duplicates, got 3 of which 2 are distinct"),
        ({}, {"local-epochs": 10**6}, "local-epochs: .* 100, got 1000000"),
        ({}, {"lr": -1.0}, "lr: "),
        ({}, {"mean": [1.0], "std": [0.0]}, "std.0: "),
        ({}, {"mean": [1.0, 2.0], "std": [1.0]}, "mean has 2 values"),
        ({}, {"frozen": "0" * 64}, "frozen weights"),
    ],
)
def test_error_names_invalid_array_or_config_key(array_changes, config, expected_message):
    model = build_model("cnn")
    arrays = get_all_arrays(model) | array_changes
    arrays = {name: values for name, values in arrays.items() if values is not None}
    with pytest.raises(InvalidInputError, match=expected_message):
        receive_model(model, arrays, {"labels": list(LABELS)} | config)


def test_labels_default_to_those_of_settings():
    model = build_model("cnn")
    label_settings = {"federation.labels": ["Fox", "cat", "dog"]}
    received = receive_model(model, get_all_arrays(model), {}, label_settings)
    assert received.model.head.labels == ("fox", "cat", "dog")


def test_client_uses_column_order_and_scaling_of_server():
    server_model = build_model("mlp", build_table_schema("a", "b"))
    local_model = build_model("mlp", build_table_schema("b", "a", centre=(9, 9)), seed=1)
    arrays = get_all_arrays(server_model)
    config = build_model_config(server_model, server_model.trunk.architecture.block_names)
    received = receive_model(local_model, arrays, config)
    assert received.model.trunk.digest == server_model.trunk.digest
    with pytest.raises(InvalidInputError, match="scale its input by its own data"):
        receive_model(local_model, arrays, {"labels": list(LABELS)})
    with pytest.raises(InvalidInputError, match="not this node's: see 'b'"):
        receive_model(build_model("mlp", build_table_schema("a", "c")), arrays, config)


def test_frozen_builtin_model_is_refused_with_an_alternative():
    model = build_model("projections", build_table_schema("a", "b"))
    with pytest.raises(InvalidInputError, match=r"use model\.source=mlp"):
        receive_model(model, model_to_arrays(model, ()), build_model_config(model, ()))


def test_head_alone_is_accepted_only_with_equal_frozen_trunk():
    model = build_model("cnn")
    head_arrays = model_to_arrays(model, ())
    config = build_model_config(model, ())
    file_settings = {"model.source": "/models/mine.onnx"}
    assert receive_model(model, head_arrays, config, file_settings).blocks == ()
    with pytest.raises(InvalidInputError, match="frozen weights"):
        receive_model(build_model("cnn", seed=1), head_arrays, config, file_settings)


def test_server_cannot_request_gradient_of_one_sample():
    config = RoundConfig.from_flower_config({"batch-size": 1, "local-steps": 1})
    assert config.to_train_request(()).batch == 16


CONFIG_KEYS = st.sampled_from(
    ["labels", "mean", "std", "columns", "lr", "local-epochs", "local-steps", "batch-size", "seed"]
)
SCALARS = st.integers() | st.floats() | st.text(max_size=4) | st.booleans()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.dictionaries(CONFIG_KEYS, SCALARS | st.lists(SCALARS, max_size=3), max_size=2))
def test_any_config_gives_finite_model_or_input_error(config_changes):
    model = build_model("mlp", build_table_schema("a", "b"))
    config = build_model_config(model, model.trunk.architecture.block_names) | config_changes
    try:
        received = receive_model(model, get_all_arrays(model), config)
        RoundConfig.from_flower_config(config).to_train_request(received.blocks)
    except InvalidInputError:
        return
    assert all(np.isfinite(weight).all() for weight in received.model.weights.values())


ONES = np.ones(build_model("cnn").trunk.architecture.width, np.float32)


def test_means_of_model_labels_are_weighted_by_sample_count():
    model = build_model("cnn")
    first_means = pair_means_with_counts({"other": ONES, "cat": ONES}, [50, 30], model)
    second_means = pair_means_with_counts({"cat": 5 * ONES}, [10], model)
    assert list(first_means) == ["cat"]
    pooled_mean = compute_weighted_mean([first_means["cat"], second_means["cat"]])
    assert np.array_equal(pooled_mean, 2 * ONES)


@pytest.mark.parametrize(
    ("mean", "counts", "expected_message"),
    [
        (ONES, [], "one count"),
        (ONES, 3, "one count"),
        (ONES, [0], "above 0"),
        (ONES[1:], [1], "shape"),
        (ONES * np.nan, [1], "out of scale"),
        (ONES * 1e30, [1], "out of scale"),
    ],
)
def test_invalid_means_are_rejected(mean, counts, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        pair_means_with_counts({"cat": mean}, counts, build_model("cnn"))


def test_client_uses_pixel_range_of_server():
    model = build_model("cnn")
    schemas = (
        IMAGE_SCHEMA.model_copy(update={"pixel_range": pixel_range})
        for pixel_range in ((7000.0, 9000.0), (7500.0, 8000.0))
    )
    server_model, client_model = (
        Model(apply_pixel_range(model.trunk, schema), model.head) for schema in schemas
    )
    config = build_model_config(server_model, server_model.trunk.architecture.block_names)
    assert config["pixel-range"] == [7000, 9000]
    received = receive_model(client_model, get_all_arrays(server_model), config)
    assert received.model.trunk.digest == server_model.trunk.digest
