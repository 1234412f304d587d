"""Tests of importing files written by PyTorch's two exporters, Keras and scikit-learn."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from tests.trainers.models.factories import (
    ENGINE,
    EXPORTED_MODELS_DIRECTORY,
    compute_logits,
    compute_softmax,
    count_trainable_parameters,
    get_block_names,
    import_onnx_file,
)

SUPPORTED_MODEL_NAMES = sorted(
    path.stem for path in EXPORTED_MODELS_DIRECTORY.glob("*.onnx") if "forest" not in path.stem
)


def import_exported_file(name, **options):
    return import_onnx_file(EXPORTED_MODELS_DIRECTORY / f"{name}.onnx", **options)


def compute_reference_probabilities(name, recipe, inputs):
    """Run the original file on one sample at a time, and return each label's probability."""
    session = onnxruntime.InferenceSession(EXPORTED_MODELS_DIRECTORY / f"{name}.onnx")
    input_name = session.get_inputs()[0].name
    scaled_inputs = inputs / np.float32(recipe.std)
    if recipe.layout == "channels_first":
        scaled_inputs = np.moveaxis(scaled_inputs, -1, 1)
    rows = [session.run(None, {input_name: sample[None]})[-1][0] for sample in scaled_inputs]
    scores = np.array([list(row.values()) if isinstance(row, dict) else row for row in rows])
    if scores.shape[1] == 1:
        return np.hstack([1 - scores, scores])
    return scores if name.startswith(("keras", "sklearn")) else compute_softmax(scores)


# ONNX Runtime cannot load keras_image, whose GELU uses an operator that is not in ONNX.
@pytest.mark.parametrize("name", sorted({*SUPPORTED_MODEL_NAMES} - {"keras_image"}))
def test_probabilities_match_original_file(name):
    model = import_exported_file(name)
    recipe = model.trunk.architecture.recipe
    inputs = create_probe_batch(recipe, 5)
    expected = compute_reference_probabilities(name, recipe, inputs)
    assert np.allclose(compute_softmax(compute_logits(model, inputs)), expected, atol=1e-5)


@pytest.mark.parametrize("name", SUPPORTED_MODEL_NAMES)
def test_gradient_step_lowers_loss_by_first_order_prediction(name):
    model = import_exported_file(name)
    inputs = create_probe_batch(model.trunk.architecture.recipe, 4)
    targets = compute_logits(model, inputs).argmin(1)
    differentiator = ENGINE.create_differentiator(
        model, get_block_names(model), shared_statistics=True, memory_limit_bytes=1 << 30
    )
    prefix_outputs = differentiator.compute_prefix(inputs)
    before = differentiator.compute_gradient(model.weights, prefix_outputs, targets)
    expected_decrease = 0.002
    squared_norm = sum(np.square(gradient).sum() for gradient in before.gradients.values())
    learning_rate = expected_decrease / squared_norm
    updated_weights = model.weights
    for weight_name, gradient in before.gradients.items():
        updated_weights[weight_name] = updated_weights[weight_name] - learning_rate * gradient
    after = differentiator.compute_gradient(updated_weights, prefix_outputs, targets)
    assert before.loss - after.loss == pytest.approx(expected_decrease, rel=0.05)


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [
        ("dynamo_residual_dynamic", 408),
        ("torchscript_residual_fixed", 408),
        ("torchscript_attention_dynamic", 3032),
    ],
)
def test_trainable_parameter_count_matches_source_module(name, parameter_count):
    trunk = import_exported_file(name).trunk
    assert count_trainable_parameters(trunk) == parameter_count
    assert not trunk.architecture.frozen


def test_recurrent_layer_is_frozen_and_later_layers_are_trainable():
    trunk = import_exported_file("torchscript_recurrent_fixed").trunk
    assert "LSTM" in trunk.architecture.frozen
    (block,) = trunk.architecture.blocks
    assert [trunk.weights[name].shape for name in block.weights] == [(12, 8), (12,)]


def test_keras_model_with_rescaling_receives_raw_channels_last_pixels():
    recipe = import_exported_file("keras_image").trunk.architecture.recipe
    assert (recipe.shape, recipe.layout, recipe.std) == ((16, 16, 3), "channels_last", (1.0,))


def test_labels_are_read_from_file_or_numbered():
    assert import_exported_file("sklearn_scaled").head.labels == ("ant", "bee", "cow")
    assert import_exported_file("sklearn_mlp_binary").head.labels == ("no", "yes")
    assert import_exported_file("keras_signal").head.labels == ("0", "1", "2", "3")


def test_tree_ensemble_is_rejected_by_operator_name():
    with pytest.raises(InvalidInputError, match="TreeEnsembleClassifier cannot learn"):
        import_exported_file("sklearn_forest")


@pytest.mark.parametrize("truncated_size", [None, 100])
def test_missing_or_truncated_external_data_is_rejected(tmp_path, truncated_size):
    path = tmp_path / "dynamo_attention_fixed.onnx"
    shutil.copy(EXPORTED_MODELS_DIRECTORY / path.name, path)
    if truncated_size:
        data_filename = f"{path.name}.data"
        content = (EXPORTED_MODELS_DIRECTORY / data_filename).read_bytes()
        (tmp_path / data_filename).write_bytes(content[:truncated_size])
    with pytest.raises(InvalidInputError, match="damaged"):
        import_onnx_file(path)


def test_external_data_outside_model_directory_is_rejected(tmp_path):
    name = "dynamo_recurrent_fixed.onnx"
    model = onnx.load(EXPORTED_MODELS_DIRECTORY / name, load_external_data=False)
    shutil.copy(EXPORTED_MODELS_DIRECTORY / f"{name}.data", tmp_path)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = f"../{entry.value}"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / name).write_bytes(model.SerializeToString())
    with pytest.raises(InvalidInputError, match="external data"):
        import_onnx_file(tmp_path / "inner" / name)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(fraction=st.floats(0.001, 0.999))
def test_truncated_file_raises_single_line_error(tmp_path_factory, fraction):
    content = (EXPORTED_MODELS_DIRECTORY / "torchscript_residual_fixed.onnx").read_bytes()
    path = tmp_path_factory.getbasetemp() / "short.onnx"
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(
        InvalidInputError, match=r"\Acannot use the model .*short.onnx: .*truncated.*\Z"
    ):
        import_onnx_file(path)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(["sklearn_scaled", "sklearn_mlp_binary", "torchscript_signal_fixed"]),
    offset=st.integers(0, 700),
    byte=st.integers(0, 255),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_corrupted_file_imports_or_raises_single_line_error(tmp_path_factory, name, offset, byte):
    content = bytearray((EXPORTED_MODELS_DIRECTORY / f"{name}.onnx").read_bytes())
    content[offset] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    try:
        assert import_onnx_file(path).head.labels
    except InvalidInputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(b"", "empty"), (b"PK\x03\x04", "not an ONNX file"), (None, "No such")],
)
def test_empty_missing_or_non_onnx_file_is_rejected(tmp_path, content, expected_message):
    if content is not None:
        (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(InvalidInputError, match=expected_message):
        import_onnx_file(tmp_path / "model.pt")
