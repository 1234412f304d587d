"""Small models written in ONNX's text syntax, and a numerical check of their gradients."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Architecture, Head, Model, Recipe, Trunk, WeightBlock
from opl.trainers.engines.load import load_engine
from opl.trainers.models.builtin import build_builtin_trunk

LARGE_MEMORY_LIMIT_BYTES = 1 << 30
LABELS = ("a", "b", "c")
ENGINE = load_engine("ort", 1)


def add_random_head(trunk):
    rng = np.random.default_rng(0)
    width = trunk.architecture.width
    weight = rng.normal(0, width**-0.5, (len(LABELS), width)).astype(np.float32)
    bias = rng.normal(size=len(LABELS)).astype(np.float32)
    return Model(trunk, Head(LABELS, weight, bias))


def create_builtin_model(name, side_length=16):
    if name == "cnn1d":
        schema = DataSchema(kind="series", shape=(side_length, 3))
    else:
        schema = DataSchema(kind="image", shape=(side_length, side_length, 3))
    return add_random_head(build_builtin_trunk(name, schema, 0))


def create_model_from_text(text, shape, *, opset=17, width=None, statistics=(), **weight_shapes):
    """Create a model in which `text` computes y from x, whose samples have `shape`.

    Each weight is a block, and `offset` is the first. x is the input plus `offset`, so that
    checking `offset` checks the gradient of x. The input is channels-last, and x is channels-first.
    """
    rng = np.random.default_rng(1)
    input_shape = (*shape[1:], shape[0])
    weight_shapes = {"offset": input_shape, **weight_shapes}
    weights = {
        name: rng.normal(0, 0.5, weight_shape).astype(np.float32)
        for name, weight_shape in weight_shapes.items()
    }
    weights |= {variance: np.abs(weights[variance]) + 0.5 for _, variance in statistics}
    permutation = [0, len(shape), *range(1, len(shape))]
    graph = onnx.parser.parse_graph(
        f"""test () => () {{
            shifted = Add(input, offset)
            x = Transpose<perm = {permutation}>(shifted)
            {text.replace(";", " ")}
            features = Flatten(y)
        }}"""
    )
    graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, tensor_shape)
        for name, tensor_shape in {"input": ("batch", *input_shape), **weight_shapes}.items()
    )
    graph.output.append(helper.make_tensor_value_info("features", TensorProto.FLOAT, None))
    opsets = [helper.make_opsetid("", opset)]
    graph_bytes = helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()
    if width is None:
        feeds = {"input": np.zeros((1, *input_shape), np.float32), **weights}
        width = create_reference_session(graph_bytes).run(None, feeds)[0].shape[1]
    statistic_names = {name for pair in statistics for name in pair}
    architecture = Architecture(
        name="test",
        recipe=Recipe(kind="series", shape=input_shape),
        width=width,
        blocks=tuple(
            WeightBlock(name=name, weights=(name,))
            for name in weights
            if name not in statistic_names
        ),
        statistics=statistics,
    )
    return add_random_head(Trunk(architecture, graph_bytes, weights))


def create_reference_session(graph):
    """Load `graph` in plain ONNX Runtime, with no optimisation."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def get_block_names(model):
    return model.trunk.architecture.block_names


def create_random_batch(model, batch_size):
    """Return inputs for `model` and their label indices."""
    rng = np.random.default_rng(2)
    recipe = model.trunk.architecture.recipe
    targets = rng.integers(0, len(LABELS), batch_size)
    if recipe.kind == "image":
        return rng.integers(0, 256, (batch_size, *recipe.shape), np.uint8), targets
    return rng.normal(size=(batch_size, *recipe.shape)).astype(np.float32), targets


def create_differentiator(
    model,
    blocks=None,
    *,
    engine=ENGINE,
    shared_statistics=True,
    memory_limit_bytes=LARGE_MEMORY_LIMIT_BYTES,
):
    """Prepare `model` for training `blocks`, which default to all of them."""
    return engine.create_differentiator(
        model,
        get_block_names(model) if blocks is None else blocks,
        shared_statistics=shared_statistics,
        memory_limit_bytes=memory_limit_bytes,
    )


def compute_model_gradient(model, batch_size, blocks=None, **options):
    """Differentiate `model` on a random batch. `options` are those of `create_differentiator`."""
    inputs, targets = create_random_batch(model, batch_size)
    differentiator = create_differentiator(model, blocks, **options)
    return differentiator.compute_gradient({}, differentiator.compute_prefix(inputs), targets)


def compute_cross_entropy(logits, targets):
    return np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets])


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that each array is within `tolerance` of the expected one, relative to its norm."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        error = np.linalg.norm(actual[name] - value)
        assert error <= tolerance * np.linalg.norm(value) + 1e-6, name


def assert_gradient_matches_central_differences(
    model,
    batch_size=3,
    *,
    reference_model=None,
    shared_statistics=True,
    step_size=2e-3,
    probe_count=24,
):
    """Compare `probe_count` values of each gradient with central differences.

    The differences come from plain ONNX Runtime, on `reference_model` if it is given.
    """
    inputs, targets = create_random_batch(model, batch_size)
    session = create_reference_session((reference_model or model).trunk.graph)

    def compute_loss(changed_weights):
        weights = model.weights | changed_weights
        feeds = {name: np.asarray(weights[name], np.float32) for name in model.trunk.weights}
        features = session.run(None, {"input": inputs, **feeds})[0].astype(np.float64)
        logits = features @ weights["head.weight"].T + weights["head.bias"]
        return compute_cross_entropy(logits, targets)

    centre_loss = compute_loss({})

    def estimate_derivative(name, index):
        """Return the central difference, and its distance from the one-sided differences.

        At a non-differentiable point, such as ReLU's, any value between those two is valid.
        """
        step = np.zeros_like(model.weights[name])
        step.flat[index] = step_size
        upper_loss = compute_loss({name: model.weights[name] + step})
        lower_loss = compute_loss({name: model.weights[name] - step})
        derivative = (upper_loss - lower_loss) / (2 * step_size)
        uncertainty = abs(upper_loss + lower_loss - 2 * centre_loss) / (2 * step_size)
        return derivative, uncertainty

    result = compute_model_gradient(model, batch_size, shared_statistics=shared_statistics)
    np.testing.assert_allclose(result.loss, centre_loss, rtol=1e-4)
    assert tuple(result.gradients) == model.get_trained_weight_names(get_block_names(model))
    rng = np.random.default_rng(3)
    for name, gradient in result.gradients.items():
        assert gradient.shape == model.weights[name].shape
        indices = rng.permutation(gradient.size)[:probe_count]
        expected, uncertainty = np.transpose(
            [estimate_derivative(name, index) for index in indices]
        )
        tolerance = 0.01 * np.abs(expected).max() + uncertainty + 4e-7 / step_size
        error = np.abs(gradient.flat[indices] - expected)
        np.testing.assert_array_less(error, tolerance, err_msg=name)
