"""Checks that imported ONNX models keep their outputs, train, and have PyTorch's gradients.

    python -m benchmarks.model_imports DIRECTORY... [--engine ort-training]

The built-in models are checked too. Requires PyTorch. Exits with status 1 if any model fails.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.model_oracle import compute_reference_gradients
from opl.protocol.errors import OplError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Model
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.step import find_frozen_prefix
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions

_BUILTIN_SCHEMAS = {
    **dict.fromkeys(
        ("cnn", "vgg16", "resnet26", "mobilenetv2"), DataSchema(kind="image", shape=(32, 32, 3))
    ),
    "cnn1d": DataSchema(kind="series", shape=(128, 9)),
    "mlp": DataSchema(kind="rows", shape=(12,)),
}
_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_OUTPUT_TOLERANCE = 5e-3  # allows for the rounding error of a float16 original
_GRADIENT_TOLERANCE = 1e-3
_DESCENT_STEP_COUNT = 10
_LOSS_FRACTION_PER_STEP = 0.02  # the first-order decrease that each step is sized for
_MAX_LOSS_RATIO = 0.95  # of the final loss to the initial loss


def compute_original_scores(path, recipe, inputs):
    """Run the unmodified file on one sample at a time. Return None if it cannot be loaded."""
    try:
        session = onnxruntime.InferenceSession(path)
    except Exception:  # ONNX Runtime's errors have no narrower base class
        return None
    (graph_input,) = session.get_inputs()
    scaled = (inputs - np.array(recipe.mean)) / np.array(recipe.std)
    if recipe.layout == "channels_first":
        scaled = np.moveaxis(scaled, -1, 1)
    scaled = np.ascontiguousarray(scaled, _DTYPES[graph_input.type])
    batch_size = graph_input.shape[0] if isinstance(graph_input.shape[0], int) else 1
    scores = []
    for sample in scaled:
        output = session.run(None, {graph_input.name: np.stack([sample] * batch_size)})[-1]
        if isinstance(output, list):  # ZipMap gives a dict for each sample
            scores.append(list(output[0].values()))
        else:
            scores.append(output.reshape(batch_size, -1)[0])
    return np.array(scores, float)


def compute_output_error(original_scores, logits):
    """Return the relative error in the closest form: logits, log-probabilities or probabilities."""
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    column_count = original_scores.shape[1]
    min_error = min(
        np.abs(scores[:, -column_count:] - original_scores).max()
        for scores in (logits, log_probabilities, np.exp(log_probabilities))
    )
    return min_error / np.abs(original_scores).max()


def compute_gradient_error(model, trained_names, prefix_outputs, targets, gradients):
    """Return the largest error of any weight's gradient, relative to the reference's norm."""
    prefix_names = find_frozen_prefix(model.trunk, trained_names).output_names
    feeds = dict(zip(prefix_names, prefix_outputs, strict=True))
    expected_gradients = compute_reference_gradients(model, trained_names, feeds, targets)
    # Some gradients are zero except for rounding, such as that of an attention key's bias.
    epsilon = 1e-5 * max(map(np.linalg.norm, expected_gradients.values()))
    return max(
        np.linalg.norm(gradients[name] - expected) / (np.linalg.norm(expected) + epsilon)
        for name, expected in expected_gradients.items()
    )


def run_gradient_descent(differentiator, weights, prefix_outputs, targets):
    """Take `_DESCENT_STEP_COUNT` steps on one batch, and return the final loss."""
    result = differentiator.compute_gradient(weights, prefix_outputs, targets)
    for _ in range(_DESCENT_STEP_COUNT):
        squared_norm = sum(np.square(gradient).sum() for gradient in result.gradients.values())
        learning_rate = _LOSS_FRACTION_PER_STEP * result.loss / squared_norm
        updated_weights = {
            name: weights[name] - learning_rate * gradient
            for name, gradient in result.gradients.items()
        }
        weights = {**weights, **updated_weights}
        result = differentiator.compute_gradient(weights, prefix_outputs, targets)
    return result.loss


def check_model(engine, model, path):
    """Return whether `model` passes, and its table cells. `path` is None for a built-in model."""
    recipe = model.trunk.architecture.recipe
    blocks = model.trunk.architecture.block_names
    trained_names = model.get_trained_weight_names(blocks)
    differentiator = engine.create_differentiator(
        model, blocks, shared_statistics=True, memory_limit_bytes=1 << 30
    )
    # Rounding can flip the sign of a ReLU's input in one batch. A wrong rule fails in all of them.
    for batch_size in (4, 3, 2):
        inputs = create_probe_batch(recipe, batch_size)
        logits = model.head.compute_logits(engine.create_extractor(model.trunk)(inputs))
        prefix_outputs = differentiator.compute_prefix(inputs)
        targets = logits.argmin(1)
        initial = differentiator.compute_gradient(model.weights, prefix_outputs, targets)
        gradient_error = compute_gradient_error(
            model, trained_names, prefix_outputs, targets, initial.gradients
        )
        if gradient_error < _GRADIENT_TOLERANCE:
            break
    final_loss = run_gradient_descent(differentiator, model.weights, prefix_outputs, targets)
    is_valid = gradient_error < _GRADIENT_TOLERANCE and final_loss < _MAX_LOSS_RATIO * initial.loss

    output_cell = "n/a"
    original_scores = compute_original_scores(path, recipe, inputs) if path else None
    if original_scores is not None:
        output_error = compute_output_error(original_scores, logits)
        output_cell = f"{output_error:.0e}"
        is_valid = is_valid and output_error < _OUTPUT_TOLERANCE
    return is_valid, (
        f"{output_cell} | {len(trained_names)} | {gradient_error:.0e} "
        f"| {initial.loss:.2f} → {final_loss:.2f} | {'ok' if is_valid else 'FAILED'}"
    )


def build_perturbed_builtin(name):
    """Build a built-in model with noise, since zero biases put activations at ReLU's kink."""
    trunk = build_builtin_trunk(name, _BUILTIN_SCHEMAS[name], seed=0)
    model = Model.with_zero_head(trunk, ("a", "b", "c"))
    rng = np.random.default_rng(0)
    return model.with_weights(
        {
            weight_name: value + 0.01 * rng.standard_normal(value.shape, np.float32)
            for weight_name, value in model.weights.items()
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--engine", default="ort")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    engine = load_engine(arguments.engine, 1)
    path_by_name = dict.fromkeys(_BUILTIN_SCHEMAS)
    for directory in arguments.directories:
        path_by_name.update({path.stem: path for path in sorted(directory.glob("*.onnx"))})

    print("| Model | Output error | Weights | Gradient error | Loss | |")
    print("|---" * 6 + "|")
    exit_status = 0
    for name, path in path_by_name.items():
        try:
            model = import_model(path, RecipeOptions()) if path else build_perturbed_builtin(name)
            has_passed, cells = check_model(engine, model, path)
        except OplError as error:
            # Refusing a model without gradients, such as a random forest, is correct.
            has_passed = "cannot learn" in str(error)
            cells = f" | | | | {'refused' if has_passed else 'FAILED'}: {error}"
        if not has_passed:
            exit_status = 1
        print(f"| {name} | {cells} |", flush=True)
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
