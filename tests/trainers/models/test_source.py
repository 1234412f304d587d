"""Tests of loading a model from each kind of source."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import INPUT_NAME, Model
from opl.trainers.engines.runtime import OrtSession
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.export import export_model
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model
from tests.trainers.models.factories import (
    ENGINE,
    EXPORTED_MODELS_DIRECTORY,
    IMAGE_SCHEMA,
    ROWS_SCHEMA,
    TEXT_SCHEMA,
    create_builtin_model,
    create_random_array,
    import_onnx_file,
)


def load_test_model(source, schema, **options):
    return load_model(str(source), schema, seed=0, options=RecipeOptions(**options))


def test_builtin_model_uses_requested_size():
    model = load_test_model("cnn", IMAGE_SCHEMA, size=64)
    assert (model.trunk.architecture.recipe.shape, model.head.labels) == ((64, 64, 3), ())
    assert not model.trunk.architecture.pretrained


@pytest.mark.parametrize(
    ("source", "schema", "options", "expected_message"),
    [
        ("resnet62", IMAGE_SCHEMA, {}, "did you mean resnet26"),
        ("MobileNetV3", IMAGE_SCHEMA, {}, "did you mean"),
        ("", IMAGE_SCHEMA, {}, "choose small, large, cnn, "),
        ("resnet26", IMAGE_SCHEMA, {"size": 30}, "supported size is 28×28"),
        ("cnn", IMAGE_SCHEMA, {"layout": "channels_last"}, "cannot be changed"),
        ("cnn", IMAGE_SCHEMA, {"mean": (1, 2)}, "mean has 2 values"),
        (
            EXPORTED_MODELS_DIRECTORY / "keras_image.onnx",
            IMAGE_SCHEMA,
            {"size": 32},
            "supported size is 16×16",
        ),
        (EXPORTED_MODELS_DIRECTORY, IMAGE_SCHEMA, {}, "no readable config.json"),
    ],
)
def test_invalid_source_or_option_is_rejected_with_explanation(
    source, schema, options, expected_message
):
    with pytest.raises(InvalidInputError, match=expected_message):
        load_test_model(source, schema, **options)


def test_exported_model_matches_columns_by_name(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(export_model(create_builtin_model("mlp", ROWS_SCHEMA)))
    superset_schema = DataSchema(kind="rows", shape=(5,), columns=("e", "d", "c", "b", "a"))
    assert load_test_model(path, superset_schema).head.labels == ("ant", "bee", "cow")
    with pytest.raises(InvalidInputError, match="column 'd'"):
        load_test_model(path, DataSchema(kind="rows", shape=(4,), columns=("a", "b", "c", "e")))
    with pytest.raises(InvalidInputError, match="does not fit the data"):
        load_test_model(path, IMAGE_SCHEMA)


def test_timm_directory_provides_weights_and_scaling(hub_root):
    trunk = load_test_model(hub_root / "maker/image", IMAGE_SCHEMA, size=32).trunk
    assert trunk.architecture.pretrained
    images = create_probe_batch(trunk.architecture.recipe, 2)
    expected_trunk = build_builtin_trunk("mobilenetv2", IMAGE_SCHEMA, seed=5)
    expected_trunk.weights["recipe.mean"][:] = 127.5
    expected_trunk.weights["recipe.std"][:] = 63.75
    assert np.allclose(
        ENGINE.create_extractor(trunk)(images), ENGINE.create_extractor(expected_trunk)(images)
    )


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("model.safetensors", "truncated", "cannot read"),
        ("config.json", '{"architecture": "resnet18"}', "as resnet18"),
        ("config.json", '{"architecture": "resnet50"}', "but not resnet50"),
        ("config.json", "[", "Invalid JSON"),
    ],
)
def test_damaged_model_directory_is_rejected_with_explanation(
    hub_root, tmp_path, filename, content, expected_message
):
    model_directory = shutil.copytree(hub_root / "maker/image", tmp_path / "copy")
    (model_directory / filename).write_text(content)
    with pytest.raises(InvalidInputError, match=expected_message):
        load_test_model(model_directory, IMAGE_SCHEMA)


def test_text_features_are_independent_of_padding_and_batch(hub_root):
    model = load_test_model(hub_root / "maker/text", TEXT_SCHEMA, size=8)
    assert (model.trunk.architecture.pretrained, model.head.labels) == (True, ())
    extractor = ENGINE.create_extractor(model.trunk)
    token_ids = np.array([[5, 9, 2, 0, 0, 0, 0, 0], range(60, 68)], np.int32)
    unpadded_features = extractor(token_ids[:1, :3])
    assert np.allclose(extractor(token_ids)[:1], unpadded_features, atol=1e-6)
    mean_embedding = create_random_array(100, 4)[[5, 9, 2]].mean(0)
    assert np.allclose(unpadded_features, mean_embedding @ create_random_array(4, 6) + 1, atol=0.1)


def test_text_prefix_skips_padding_tokens(hub_root, monkeypatch):
    trunk = load_test_model(hub_root / "maker/text", TEXT_SCHEMA, size=8).trunk
    model = Model.with_zero_head(trunk, ("a", "b"))
    differentiator = ENGINE.create_differentiator(
        model, (), shared_statistics=False, memory_limit_bytes=1 << 30
    )
    token_ids = np.array([[5, 9, 2, 0, 0, 0, 0, 0], [7, 0, 0, 0, 0, 0, 0, 0]], np.int32)
    expected = ENGINE.create_extractor(trunk)(token_ids)
    differentiator.compute_prefix(token_ids[:0])
    input_shapes = []
    original_run = OrtSession.run

    def record_input_shape(session, feeds):
        input_shapes.append(feeds[INPUT_NAME].shape)
        return original_run(session, feeds)

    monkeypatch.setattr(OrtSession, "run", record_input_shape)
    np.testing.assert_array_equal(differentiator.compute_prefix(token_ids)[0], expected)
    assert input_shapes == [(1, 3), (1, 1)]


def test_exported_text_model_includes_tokenizer(hub_root, tmp_path):
    model = load_test_model(hub_root / "maker/text", TEXT_SCHEMA)
    path = tmp_path / "model.onnx"
    path.write_bytes(export_model(Model(model.trunk, model.head.with_labels(("a", "b")))))
    expected = (hub_root / "maker/text/tokenizer.json").read_bytes()
    assert import_onnx_file(path).trunk.tokenizer == expected


def test_importing_options_and_hub_does_not_load_onnx():
    modules = ", ".join(f"opl.trainers.models.{name}" for name in ("options", "hub"))
    script = f"import sys, {modules}; sys.exit(any('onnx' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
