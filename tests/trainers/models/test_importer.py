"""Tests of the importer on hand-written graphs, one for each way in which exporters differ."""

import json
import math

import numpy as np
import onnx
import pytest

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.models.export import export_model
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from tests.trainers.models.factories import (
    AUDIO_SCHEMA,
    IMAGE_SCHEMA,
    ROWS_SCHEMA,
    SERIES_SCHEMA,
    compute_logits,
    create_builtin_model,
    create_random_array,
    import_onnx_file,
    write_onnx_file,
)

INPUTS = create_random_array(5, 4)
HIDDEN_WEIGHT = create_random_array(4, 6)
OUTPUT_WEIGHT = create_random_array(6, 3)
TWELVE_LABELS = tuple("abcdefghijkl")
LINEAR_GRAPH = "(float[N, 4] x) => (float[N, 12] y) { y = MatMul(x, w) }"
POOLING_GRAPH = """(float[N, 3, H, W] x) => (float[N, 2] y) {
    p = GlobalAveragePool(x)  f = Flatten(p)  y = MatMul(f, w) }"""


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.onnx"


def test_float16_opset_7_graph_with_batch_size_one_is_imported(model_path):
    graph = """(float16[1, 4] input) => (float16[1, 3] features) {
        shape = Constant<value = int64[2] {1, 6}>()
        a = MatMul(input, w)  b = Clip<min = 0.0, max = 1.0>(a)  c, mask = Dropout<ratio = 0.5>(b)
        d = Reshape(c, shape)  e = MatMul(d, v)  features = Softmax(e) }"""
    weights = {"w": HIDDEN_WEIGHT.astype(np.float16), "v": OUTPUT_WEIGHT.astype(np.float16)}
    model = import_onnx_file(write_onnx_file(model_path, graph, 7, **weights))
    assert model.trunk.architecture.width == 6
    expected = (INPUTS @ HIDDEN_WEIGHT).clip(0, 1) @ OUTPUT_WEIGHT
    assert np.allclose(compute_logits(model, INPUTS), expected, atol=0.01)


def test_fixed_batch_size_above_one_becomes_dynamic(model_path):
    graph = """(float[8, 4] x) => (float[8, 3] y) {
        a = MatMul(x, w)  b = Reshape(a, pairs)  c = Softmax(b)  d = Reshape(c, rows)
        y = MatMul(d, v) }"""
    model = import_onnx_file(
        write_onnx_file(
            model_path, graph, w=HIDDEN_WEIGHT, v=OUTPUT_WEIGHT, pairs=[24, 2], rows=[8, 6]
        )
    )
    pairs = np.exp(INPUTS @ HIDDEN_WEIGHT).reshape(-1, 2)
    expected = (pairs / pairs.sum(1, keepdims=True)).reshape(5, 6) @ OUTPUT_WEIGHT
    assert np.allclose(compute_logits(model, INPUTS), expected, atol=1e-5)


def test_graph_that_reduces_over_batch_axis_is_rejected(model_path):
    graph = """(float[2, 4] x) => (float[1, 3] y) {
        a = MatMul(x, w)  b = ReduceMean<axes = [0]>(a)  y = MatMul(b, v) }"""
    with pytest.raises(InvalidInputError, match="dynamic batch axis"):
        import_onnx_file(write_onnx_file(model_path, graph, w=HIDDEN_WEIGHT, v=OUTPUT_WEIGHT))


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("Erfc", math.erfc),
        ("Gelu", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        ('Gelu<approximate = "tanh">', lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        ("Mish", lambda x: x * math.tanh(math.log1p(math.exp(x)))),
    ],
)
def test_operator_outside_opset_is_rewritten(model_path, operator, function):
    graph = f"(float[N, 4] x) => (float[N, 6] y) {{ a = {operator}(x)  y = MatMul(a, w) }}"
    expected = np.vectorize(function)(INPUTS) @ HIDDEN_WEIGHT
    model = import_onnx_file(write_onnx_file(model_path, graph, 20, w=HIDDEN_WEIGHT))
    assert np.allclose(compute_logits(model, INPUTS), expected, atol=2e-3)


def test_scikit_learn_column_selector_and_imputer_are_rewritten(model_path):
    graph = """(float[N, 4] x) => (float[N, 6] y) {
        a = ai.onnx.ml.ArrayFeatureExtractor(x, columns)
        b = ai.onnx.ml.Imputer<imputed_value_floats = [7.0, 8.0], replaced_value_float = -1.0>(a)
        y = MatMul(b, w) }"""
    model = import_onnx_file(
        write_onnx_file(model_path, graph, columns=[3, 1], w=HIDDEN_WEIGHT[:2])
    )
    assert np.allclose(
        compute_logits(model, np.float32([[0, -1, 0, 2]])), [2, 8] @ HIDDEN_WEIGHT[:2], atol=1e-5
    )


@pytest.mark.parametrize(("activation", "width"), [("Identity", 3), ("Relu", 5)])
def test_convolutional_head_is_extracted_only_if_linear(model_path, activation, width):
    graph = f"""(float[1, 3, 8, 8] x) => (float[1, 5, 1, 1] y) {{
        a = Conv(x, w)  b = {activation}(a)  y = GlobalAveragePool(b) }}"""
    kernel = create_random_array(5, 3, 1, 1)
    model = import_onnx_file(write_onnx_file(model_path, graph, w=kernel))
    images = create_probe_batch(model.trunk.architecture.recipe, 3)
    scores = images / 255 @ kernel[:, :, 0, 0].T
    expected = (scores.clip(0) if activation == "Relu" else scores).mean((1, 2))
    assert model.trunk.architecture.width == width
    assert np.allclose(compute_logits(model, images), expected, atol=1e-5)


QUANTISED_GRAPH_BODIES = {
    "dynamic": """q, s, z = DynamicQuantizeLinear(x)  a = MatMulInteger(q, w, z)
        b = Cast<to = 1>(a)  t = Mul(s, step)  c = Mul(b, t)  h = Relu(c)
        r, u, o = DynamicQuantizeLinear(h)  d = MatMulInteger(r, v, o)
        e = Cast<to = 1>(d)  k = Mul(u, step)  y = Mul(e, k)""",
    "static": """f = DequantizeLinear(w, step)  a = MatMul(x, f)  b = Relu(a)
        q = QuantizeLinear(b, step)  h = DequantizeLinear(q, step)
        g = DequantizeLinear(v, step)  c = MatMul(h, g)
        r = QuantizeLinear(c, step, zero_point)  y = DequantizeLinear(r, step, zero_point)""",
}


@pytest.mark.parametrize("quantisation", QUANTISED_GRAPH_BODIES)
def test_quantised_layers_are_frozen_and_head_is_float(model_path, quantisation):
    graph = f"(float[N, 4] x) => (float[N, 3] y) {{ {QUANTISED_GRAPH_BODIES[quantisation]} }}"
    hidden_weight, output_weight = (
        np.round(20 * matrix).astype(np.int8) for matrix in (HIDDEN_WEIGHT, OUTPUT_WEIGHT)
    )
    model = import_onnx_file(
        write_onnx_file(
            model_path,
            graph,
            w=hidden_weight,
            v=output_weight,
            step=np.float32(0.05),
            zero_point=np.uint8(128),
        )
    )
    architecture = model.trunk.architecture
    assert (architecture.width, architecture.blocks) == (6, ())
    assert "quantised" in architecture.frozen
    expected = (INPUTS @ hidden_weight / 20).clip(0) @ output_weight / 20
    assert np.allclose(compute_logits(model, INPUTS), expected, atol=0.15)


def test_deduplicated_tensors_become_separate_weights(model_path):
    graph = """(float[N, 6] x) => (float[N, 3] y) {
        a = Gemm(x, w, zeros)  b = BatchNormalization(a, ones, zeros, zeros, ones)  c = Relu(b)
        y = MatMul(c, v) }"""
    constants = {"zeros": np.zeros(6, np.float32), "ones": np.ones(6, np.float32)}
    write_onnx_file(model_path, graph, w=create_random_array(6, 6), v=OUTPUT_WEIGHT, **constants)
    architecture = import_onnx_file(model_path).trunk.architecture
    assert len({*architecture.blocks[0].weights, *architecture.statistics[0]}) == 6


def test_blocks_do_not_split_skip_connections(model_path):
    graph = """(float[N, 4] x) => (float[N, 3] y) {
        a = MatMul(x, w)
        b = LayerNormalization(a, g1)  c = MatMul(b, w1)  d = Add(a, c)
        e = LayerNormalization(d, g2)  f = MatMul(e, w2)  h = Add(d, f)
        y = MatMul(h, v) }"""
    weights = {
        "g1": create_random_array(6),
        "g2": -create_random_array(6),
        "w1": create_random_array(6, 6),
        "w2": -create_random_array(6, 6),
    }
    write_onnx_file(model_path, graph, w=HIDDEN_WEIGHT, v=OUTPUT_WEIGHT, **weights)
    blocks = import_onnx_file(model_path).trunk.architecture.blocks
    assert [block.weights for block in blocks] == [("w", "g1", "w1"), ("g2", "w2")]


@pytest.mark.parametrize(
    ("mapping_json", "expected_labels"),
    [
        (
            json.dumps(
                {str(index): label for index, label in enumerate(TWELVE_LABELS)}, sort_keys=True
            ),
            TWELVE_LABELS,
        ),
        (
            json.dumps({label: 11 - index for index, label in enumerate(TWELVE_LABELS)}),
            TWELVE_LABELS[::-1],
        ),
        ("-" * 100_000 + "1", tuple(map(str, range(12)))),
    ],
    ids=["sorted as text", "label to index", "nested too deeply"],
)
def test_label_mapping_is_ordered_by_index(model_path, mapping_json, expected_labels):
    write_onnx_file(
        model_path, LINEAR_GRAPH, metadata={"names": mapping_json}, w=create_random_array(4, 12)
    )
    assert import_onnx_file(model_path).head.labels == expected_labels


def test_edited_labels_in_exported_file_are_normalised(model_path):
    model = create_builtin_model("mlp", ROWS_SCHEMA)
    proto = onnx.load_from_string(export_model(model))
    (entry,) = (entry for entry in proto.metadata_props if entry.key == "labels")
    entry.value = '["Wasp", "Bee ", "07"]'
    onnx.save(proto, model_path)
    restored = import_onnx_file(model_path)
    assert restored.head.labels == ("wasp", "bee", "7")
    assert restored.trunk.digest == model.trunk.digest


@pytest.mark.parametrize(
    ("metadata", "expected_labels"),
    [
        ({"labels": '["Cat ", "Dog"]'}, ("cat", "dog")),
        ({"names": "{0: 'cat', 1: 'dog'}"}, ("cat", "dog")),
        ({"labels": '["cat", "CAT"]'}, ("cat", "cat (1)")),
        ({"labels": '["cat"]'}, ("0", "1")),
        ({"labels": "cat, dog"}, ("cat", "dog")),
    ],
)
def test_metadata_labels_are_used_only_if_valid(model_path, metadata, expected_labels):
    write_onnx_file(model_path, POOLING_GRAPH, metadata=metadata, w=create_random_array(3, 2))
    assert import_onnx_file(model_path).head.labels == expected_labels


@pytest.mark.parametrize(
    ("options", "expected_logit"),
    [
        ({}, 0.2),
        ({"mean": 0.5, "std": (0.25, 0.25, 0.25)}, -1.2),
        ({"mean": (41, 41, 41), "std": 2}, 5),
        ({"std": 1}, 51),
    ],
)
def test_mean_and_std_options_scale_pixels(model_path, options, expected_logit):
    model = import_onnx_file(
        write_onnx_file(model_path, POOLING_GRAPH, w=np.eye(3, 2, dtype=np.float32)),
        size=(4, 6),
        **options,
    )
    assert np.allclose(
        compute_logits(model, np.full((1, 4, 6, 3), 51, np.uint8)), expected_logit, atol=1e-5
    )


@pytest.mark.parametrize(
    ("input_shape", "schema", "shape", "axis_order"),
    [
        ("3, 32", SERIES_SCHEMA, (32, 3), (0, 2, 1)),
        ("32, 3", SERIES_SCHEMA, (32, 3), (0, 1, 2)),
        ("96", SERIES_SCHEMA, (32, 3), (0, 1, 2)),
        ("1, 40, 20", AUDIO_SCHEMA, (20, 40), (0, 2, 1)),
        ("8, 8", IMAGE_SCHEMA, (8, 8, 1), (0, 1, 2, 3)),
        ("8, 6, 3", IMAGE_SCHEMA, (8, 6, 3), (0, 1, 2, 3)),
        ("48", DataSchema(kind="image", shape=(4, 4, 3)), (4, 4, 3), (0, 3, 1, 2)),
    ],
)
def test_samples_are_converted_to_graph_input_layout(
    model_path, input_shape, schema, shape, axis_order
):
    graph = f"(float[N, {input_shape}] x) => (float[N, 2] y) {{ f = Flatten(x)  y = MatMul(f, w) }}"
    weight = create_random_array(math.prod(shape), 2)
    model = import_onnx_file(write_onnx_file(model_path, graph, w=weight), schema, std=1)
    recipe = model.trunk.architecture.recipe
    assert (recipe.kind, recipe.shape, recipe.columns) == (schema.kind, shape, schema.columns)
    inputs = create_probe_batch(recipe, 2)
    expected = inputs.transpose(axis_order).reshape(2, -1) @ weight
    assert np.allclose(compute_logits(model, inputs), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("signature", "body", "schema", "expected_message"),
    [
        ("float[N, 5] x", "y = Relu(x)", ROWS_SCHEMA, "shape 5 does not fit rows data of shape 4"),
        ("float[N, 4] x", "y = Relu(x)", IMAGE_SCHEMA, "shape 4 does not fit image data"),
        ("float[N, 3, 32] x", "y = Relu(x)", IMAGE_SCHEMA, "3×32 does not fit image data"),
        ("float[N, 3, 8, 8] x", "y = Relu(x)", None, "not a classifier"),
        ("float[N, 4] x, float[N, 4] z", "y = Add(x, z)", ROWS_SCHEMA, "2 inputs"),
        ("float[N, 4] x", "a = com.example.Warp(x)  y = Relu(a)", ROWS_SCHEMA, "Warp"),
        ("float[N, 4] x", "y = Softmax(y)", ROWS_SCHEMA, "defined twice, or after its first use"),
        ("float[999999999, 4] x", "y = Relu(x)", ROWS_SCHEMA, "fixed batch of 999999999"),
        ("float[N, 4] x", "y = MatMul(x, x)", ROWS_SCHEMA, "ONNX Runtime cannot run the graph"),
    ],
)
def test_unsupported_graph_raises_single_line_error(
    model_path, signature, body, schema, expected_message
):
    write_onnx_file(model_path, f"({signature}) => (float[N, M] y) {{ {body} }}")
    with pytest.raises(InvalidInputError, match=rf"\A.*{expected_message}.*\Z"):
        import_onnx_file(model_path, schema)
