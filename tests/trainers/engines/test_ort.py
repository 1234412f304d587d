"""The default engine on whole models: block subsets, micro-batches, threads and invalid graphs."""

import time
from dataclasses import replace

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Head, Model
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.planner import MicroBatchPlanner, estimate_training_memory
from opl.trainers.engines.selection import Target
from opl.trainers.models.builtin import build_builtin_trunk
from tests.trainers.engines.graphs import (
    ENGINE,
    LARGE_MEMORY_LIMIT_BYTES,
    assert_close,
    assert_gradient_matches_central_differences,
    compute_cross_entropy,
    compute_model_gradient,
    create_builtin_model,
    create_differentiator,
    create_model_from_text,
    create_random_batch,
    create_reference_session,
    get_block_names,
)

BATCH_NORM_OPTIONS = {"w": (4,), "b": (4,), "m": (4,), "v": (4,), "statistics": (("m", "v"),)}


@pytest.mark.parametrize("name", ["cnn", "cnn1d"])
def test_builtin_gradient_matches_central_differences(name):
    model = create_builtin_model(name, 8)
    # On noise, cnn's cosine filters give exact zeros, and values too large for float32 differences.
    kernel = model.weights["conv1.weight"]
    kernel[:] = np.random.default_rng(0).normal(0, 0.3, kernel.shape)
    assert_gradient_matches_central_differences(model, 2, step_size=3e-4, probe_count=8)


@pytest.mark.parametrize(
    ("name", "side_length"), [("vgg16", 32), ("resnet26", 16), ("mobilenetv2", 32)]
)
def test_deep_builtin_directional_derivative_equals_gradient_norm(name, side_length):
    model = create_builtin_model(name, side_length)
    inputs, targets = create_random_batch(model, 4)
    session = create_reference_session(model.trunk.graph)
    result = compute_model_gradient(model, 4)
    gradient_norm = np.sqrt(sum(np.sum(gradient**2) for gradient in result.gradients.values()))

    def compute_loss(distance):
        step_size = np.float32(distance / gradient_norm)
        stepped_model = model.with_weights(
            {
                weight_name: model.weights[weight_name] + step_size * gradient
                for weight_name, gradient in result.gradients.items()
            }
        )
        (features,) = session.run(None, {"input": inputs, **stepped_model.trunk.weights})
        logits = stepped_model.head.compute_logits(features).astype(np.float64)
        return compute_cross_entropy(logits, targets)

    assert result.loss == pytest.approx(compute_loss(0), rel=1e-4)
    distance = 2e-3 / gradient_norm
    derivative = (compute_loss(distance) - compute_loss(-distance)) / (2 * distance)
    assert derivative == pytest.approx(gradient_norm, rel=0.03)


@pytest.mark.parametrize("block_indices", [(), (0,), (1,), (2,), (0, 2), (1, 2)])
def test_block_subset_gradients_match_full_model(block_indices):
    model = create_builtin_model("resnet26", 8)
    blocks = tuple(get_block_names(model)[index] for index in block_indices)
    full_result = compute_model_gradient(model, 4)
    subset_result = compute_model_gradient(model, 4, blocks)
    assert create_differentiator(model, blocks).has_prefix == (0 not in block_indices)
    assert subset_result.loss == pytest.approx(full_result.loss, rel=1e-4)
    trained_names = model.get_trained_weight_names(blocks)
    expected = {name: full_result.gradients[name] for name in trained_names}
    assert_close(subset_result.gradients, expected, 1e-2)
    batch_norm_count = sum("bn" in name and name.endswith("bias") for name in trained_names)
    assert len(subset_result.statistics) == 2 * batch_norm_count


def test_prefix_may_contain_operators_without_gradient():
    text = "m = Mul(x, a) c = MatMul(m, w) t = Tan(c) y = Mul(t, b)"
    model = create_model_from_text(text, (3, 4), a=(4,), w=(4, 4), b=(4,))
    assert compute_model_gradient(model, 2, ("b",)).gradients["b"].any()
    with pytest.raises(InvalidInputError, match="Tan"):
        compute_model_gradient(model, 2, ("w",))


def test_prefix_ends_where_every_output_has_row_per_sample():
    text = """c = MatMul(x, w) t = Transpose<perm = [1, 0, 2]>(c) m = Mul(t, b)
              u = Transpose<perm = [1, 0, 2]>(m) y = Add(u, x)"""
    model = create_model_from_text(text, (2, 3), w=(3, 3), b=(3,))
    inputs, _ = create_random_batch(model, 5)
    prefix_outputs = create_differentiator(model, ("b",)).compute_prefix(inputs)
    assert [output.shape for output in prefix_outputs] == [(5, 2, 3), (5, 2, 3)]
    subset_gradients = compute_model_gradient(model, 5, ("b",)).gradients
    full_gradients = compute_model_gradient(model, 5).gradients
    assert_close(subset_gradients, {name: full_gradients[name] for name in subset_gradients})


def test_differentiator_uses_weights_argument():
    model = create_builtin_model("cnn")
    inputs, targets = create_random_batch(model, 4)
    halved_weights = {
        name: model.weights[name] * 0.5
        for name in model.get_trained_weight_names(get_block_names(model))
    }
    actual = create_differentiator(model).compute_gradient(halved_weights, (inputs,), targets)
    assert actual.loss != compute_model_gradient(model, 4).loss
    expected = compute_model_gradient(model.with_weights(halved_weights), 4)
    assert_close(actual.gradients, expected.gradients)


def test_models_with_same_graph_use_their_own_frozen_weights():
    original = create_builtin_model("cnn")
    negated = original.with_weights(
        {name: -value for name, value in original.trunk.weights.items()}
    )
    for model in (original, negated):
        expected_loss = compute_model_gradient(model, 3).loss
        actual_loss = compute_model_gradient(model, 3, get_block_names(model)[1:2]).loss
        assert actual_loss == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 7, 33])
def test_threads_and_micro_batches_do_not_change_result(batch_size):
    text = "n = BatchNormalization(x, w, b, m, v) t = Tanh(n) y = GlobalAveragePool(t)"
    model = create_model_from_text(text, (4, 16, 16), **BATCH_NORM_OPTIONS)
    expected = compute_model_gradient(model, batch_size)
    two_sample_bytes = estimate_training_memory(model, get_block_names(model), 2)
    for options in ({"engine": load_engine("ort", 3)}, {"memory_limit_bytes": two_sample_bytes}):
        actual = compute_model_gradient(model, batch_size, **options)
        assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
        assert_close(actual.gradients, expected.gradients)
        assert_close(actual.statistics, expected.statistics)


@pytest.mark.parametrize("shared_statistics", [False, True])
def test_statistics_cover_whole_batch(shared_statistics):
    text = "y = BatchNormalization(x, w, b, m, v)"
    model = create_model_from_text(text, (4, 16, 16), **BATCH_NORM_OPTIONS)
    x = create_random_batch(model, 9)[0] + model.weights["offset"]
    expected = {"m": x.mean((0, 1, 2)), "v": x.var((0, 1, 2))}
    two_sample_bytes = estimate_training_memory(model, get_block_names(model), 2)
    for limit_bytes in (LARGE_MEMORY_LIMIT_BYTES, two_sample_bytes):
        result = compute_model_gradient(
            model, 9, shared_statistics=shared_statistics, memory_limit_bytes=limit_bytes
        )
        assert_close(result.statistics, expected)


def test_threads_do_not_split_batch_that_uses_its_own_statistics():
    text = "n = BatchNormalization(x, w, b, m, v) t = Tanh(n) y = GlobalAveragePool(t)"
    model = create_model_from_text(text, (4, 64, 64), **BATCH_NORM_OPTIONS)
    actual = compute_model_gradient(
        model, 64, ("w",), engine=load_engine("ort", 4), shared_statistics=False
    )
    expected = compute_model_gradient(model.with_weights(actual.statistics), 64, ("w",))
    assert_close(actual.gradients, expected.gradients, 1e-5)


def test_recomputing_activations_does_not_change_gradient():
    text = """n = BatchNormalization(x, w, b, m, v) r = Relu(n) c = Conv<pads = [1, 1, 1, 1]>(r, k)
              g = InstanceNormalization(c, w, b) s = Relu(g) p = MaxPool<kernel_shape = [2, 2]>(s)
              y = GlobalAveragePool(p)"""
    model = create_model_from_text(text, (4, 128, 128), k=(4, 4, 3, 3), **BATCH_NORM_OPTIONS)
    differentiator = create_differentiator(model, shared_statistics=False)
    inputs, targets = create_random_batch(model, 2)
    expected = differentiator.compute_gradient({}, (inputs,), targets)
    # A repeated batch has the same statistics, and exceeds the threshold for recomputation.
    repeated_inputs = np.tile(inputs, (15, 1, 1, 1))
    actual = differentiator.compute_gradient({}, (repeated_inputs,), np.tile(targets, 15))
    assert_close(actual.gradients, expected.gradients, 2e-2)


@pytest.mark.parametrize("batch_size", [0, 1, 150])
def test_extractor_accepts_any_batch_size(batch_size):
    model = create_builtin_model("cnn", 32)
    inputs, _ = create_random_batch(model, 150)
    session = create_reference_session(model.trunk.graph)
    (expected,) = session.run(None, {"input": inputs, **model.trunk.weights})
    actual = ENGINE.create_extractor(model.trunk)(inputs[:batch_size])
    np.testing.assert_allclose(actual, expected[:batch_size], atol=1e-4)


def test_threads_use_no_cpu_between_calls():
    model = create_builtin_model("resnet26", 8)
    engine = load_engine("ort", 2)
    compute_model_gradient(model, 8, engine=engine, shared_statistics=False)
    extract_features = engine.create_extractor(model.trunk)
    extract_features(create_random_batch(model, 8)[0])
    start_seconds = time.process_time()
    time.sleep(0.1)
    assert time.process_time() - start_seconds < 0.02


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("y = Frobnicate(x)", "Frobnicate is not valid"),
        ("y = Add(x, missing)", "undefined tensor 'missing'"),
        ("y = MatMul(x, w)", "MatMul is not valid"),
        ("y = Conv(x, w)", "Conv"),
        ("y = Conv<strides = [0]>(x, k)", r"Conv .*strides must be positive, got \[0\]"),
        ("y = Conv<group = 0>(x, k)", "Conv .*group must be positive, got 0"),
        ("y = MaxPool<kernel_shape = [9]>(x)", "MaxPool|features"),
        ("y = InstanceNormalization(x, w, w)", "InstanceNormalization"),
        ("s = Constant<value_ints = [0, 5]>() y = Reshape(x, s)", "Reshape|features"),
        ("n = NonZero(x) y = Cast<to = 1>(n)", "cannot be known in advance"),
        ("y = Concat<axis = 1>(x, x)", "features have the shape"),
        ("y = Cast<to = 11>(x)", "features have the type float64, expected float32"),
    ],
)
def test_invalid_graph_is_rejected_with_one_line_message(text, expected_message):
    model = create_model_from_text(text, (3, 4), width=12, w=(3, 5, 1), k=(3, 3, 1))
    with pytest.raises(InvalidInputError, match=expected_message) as error_info:
        compute_model_gradient(model, 2)
    assert "\n" not in str(error_info.value)


def test_invalid_arguments_are_rejected():
    model = create_builtin_model("cnn")
    inputs, targets = create_random_batch(model, 2)
    empty_head = Head.create_empty(model.trunk.architecture.width)
    narrow_head = Head.create_empty(5).with_labels(("a", "b"))
    with pytest.raises(OplError, match="no block nose"):
        create_differentiator(model, ("nose",))
    with pytest.raises(OplError, match="no labels"):
        create_differentiator(Model(model.trunk, empty_head), ())
    with pytest.raises(OplError, match="head does not fit"):
        create_differentiator(Model(model.trunk, narrow_head), ())
    with pytest.raises(InvalidInputError, match="not ONNX"):
        ENGINE.create_extractor(replace(model.trunk, graph=b"\xff" * 9))
    with pytest.raises(InvalidInputError, match="cannot run this model"):
        create_differentiator(model).compute_gradient({}, (inputs[:, :5],), targets)
    with pytest.raises(InvalidInputError, match="no engine torch"):
        load_engine("torch", 1)


def test_low_memory_reduces_parallelism_before_micro_batch_size():
    trunk = build_builtin_trunk("vgg16", DataSchema(kind="image", shape=(32, 32, 3)), 0)
    model = Model(trunk, Head.create_empty(trunk.architecture.width).with_labels(("a", "b")))
    planner = MicroBatchPlanner(
        model, get_block_names(model), shared_statistics=True, target=Target.CPU, thread_count=2
    )
    plan = planner.get_plan(64, 128 << 20)
    assert plan.parallel_count == 1
    assert min(plan.micro_batch_sizes) >= 8
