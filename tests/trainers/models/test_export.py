"""Tests of exporting a model to ONNX and importing the result."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.models.export import export_model
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from tests.trainers.models.factories import (
    EXPORTED_MODELS_DIRECTORY,
    IMAGE_SCHEMA,
    ROWS_SCHEMA,
    compute_logits,
    compute_softmax,
    create_builtin_model,
    import_onnx_file,
)

MODEL_FACTORIES = {
    "resnet26": lambda: create_builtin_model("resnet26", IMAGE_SCHEMA),
    "mlp": lambda: create_builtin_model("mlp", ROWS_SCHEMA, ("naïve", "猫", "🐝")),
    "imported": lambda: import_onnx_file(
        EXPORTED_MODELS_DIRECTORY / "torchscript_recurrent_fixed.onnx"
    ),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_exported_file_runs_in_onnx_runtime_and_round_trips_exactly(tmp_path, name):
    model = MODEL_FACTORIES[name]()
    path = tmp_path / "model.onnx"
    path.write_bytes(export_model(model))
    onnx.checker.check_model(path, full_check=True)

    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    recipe = model.trunk.architecture.recipe
    assert tuple(json.loads(metadata["labels"])) == model.head.labels
    assert tuple(json.loads(metadata["recipe"])["shape"]) == recipe.shape
    inputs = create_probe_batch(recipe, 3)
    scores, features = session.run(["scores", "features"], {"input": inputs})
    assert np.allclose(scores, compute_softmax(compute_logits(model, inputs)), atol=1e-5)
    assert features.shape == (3, model.trunk.architecture.width)

    restored = import_onnx_file(path)
    assert restored.trunk.graph == model.trunk.graph
    assert restored.trunk.architecture == model.trunk.architecture
    assert restored.head.labels == model.head.labels
    np.testing.assert_equal(restored.weights, model.weights)


def test_exported_file_modified_by_another_tool_uses_generic_import(tmp_path):
    model = create_builtin_model("cnn", IMAGE_SCHEMA, ("ant", "🐝"))
    path = tmp_path / "model.onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(export_model(model), options)
    restored = import_onnx_file(path)
    inputs = create_probe_batch(model.trunk.architecture.recipe, 2)
    assert restored.head.labels == model.head.labels
    assert np.allclose(compute_logits(restored, inputs), compute_logits(model, inputs), atol=1e-4)


def test_model_without_labels_cannot_be_exported():
    with pytest.raises(InvalidInputError, match="not learned any label"):
        export_model(create_builtin_model("mlp", ROWS_SCHEMA, labels=()))
