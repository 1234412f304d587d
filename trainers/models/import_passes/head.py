"""Finds a classifier's logits, and splits off its last linear layer as the head.

Exporters express that layer in many ways, so its weights are measured instead of parsed: an input
with a single non-zero feature gives one column of the matrix.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import onnx

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_FEATURES
from opl.trainers.core.model import Array, Head
from opl.trainers.models.import_passes.mutable_graph import MutableGraph
from opl.trainers.models.recipes import format_shape

_WeightAndBias: TypeAlias = tuple[Array, Array]

# Operators that exporters append to the logits. None of them changes the top label.
_POSTPROCESSING_OP_TYPES = frozenset(
    {"Softmax", "LogSoftmax", "Sigmoid", "Log", "ArgMax", "ZipMap", "Normalizer"}
    | {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "QuantizeLinear", "DequantizeLinear"}
)
_LINEAR_OP_TYPES = frozenset({"Gemm", "MatMul", "Conv", "MatMulInteger"})
_IMPULSE_AMPLITUDE = 256.0  # large, so that the rounding error of the bias is negligible
_IMPULSE_BATCH_SIZE = 128
_LINEARITY_TOLERANCE = 0.02  # the relative error of 8-bit inputs
_MAX_IDENTITY_HEAD_WIDTH = 4096  # an identity head's matrix is square


def strip_postprocessing(graph: MutableGraph) -> None:
    """Make the logits the output of `graph`, and remove the nodes after them."""
    producers = graph.get_producers()
    node = producers.get(graph.output)
    while node:
        input_name = _get_postprocessing_input(node, producers)
        if not input_name:
            break
        if node.op_type != "DequantizeLinear":  # whose input is quantised, so is not the logits
            graph.output = input_name
        node = producers.get(input_name)
    graph.prune_unused()


def _get_postprocessing_input(node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> str:
    """Return the tensor that `node` post-processes, or an empty string for any other node."""
    if node.op_type == "ArrayFeatureExtractor":  # maps the top index to its label
        return str(node.input[1])
    if node.op_type == "Concat" and len(node.input) == 2:  # scikit-learn's [1 - p, p]
        producer = producers.get(node.input[0])
        if producer and producer.op_type == "Sub" and producer.input[1] == node.input[1]:
            return str(node.input[1])
    return str(node.input[0]) if node.op_type in _POSTPROCESSING_OP_TYPES else ""


def extract_head(graph: MutableGraph, batch: Array) -> Head:
    """Make `graph` output features, and return the head that maps those to its logits.

    Its labels are "0", "1" and so on.
    """
    weight, bias = _extract_linear_layer(graph, batch) or _create_identity_layer(graph, batch)
    if len(bias) == 1:  # a binary classifier's single logit, for the positive label
        weight = np.pad(weight, ((1, 0), (0, 0)))
        bias = np.pad(bias, (1, 0))
    return Head(tuple(map(str, range(len(bias)))), np.ascontiguousarray(weight), bias)


def _create_identity_layer(graph: MutableGraph, batch: Array) -> _WeightAndBias:
    """Use the logits as the features, for a model such as SqueezeNet that ends non-linearly."""
    logits = graph.compute_output(batch)[0]
    if not _is_vector(logits) or logits.size > _MAX_IDENTITY_HEAD_WIDTH:
        raise InvalidInputError(
            f"the graph is not a classifier: expected one score for each of at most "
            f"{_MAX_IDENTITY_HEAD_WIDTH} labels, got shape {format_shape(logits.shape)} per sample"
        )
    graph.output = graph.add_node("Flatten", graph.output, axis=1)
    return np.eye(logits.size, dtype=np.float32), np.zeros(logits.size, np.float32)


def _is_vector(array: Array) -> bool:
    """Return whether `array` has at most one dimension that is not 1."""
    return bool(array.size == max(array.shape, default=1))


def _extract_linear_layer(graph: MutableGraph, batch: Array) -> _WeightAndBias | None:
    """Remove and return the last layer of `graph`. Return None if that layer is not linear."""
    last_layer = _find_last_linear_layer(graph)
    if last_layer is None:
        return None
    input_name, is_convolution = last_layer
    run = graph.run_batches([batch], [input_name])[0]
    if not _is_vector(run[graph.output][0]) or len(run[input_name]) != len(batch):
        return None
    input_shape = run[input_name].shape[1:]
    head_graph = _create_head_graph(graph, input_name)
    inputs = np.random.default_rng(0).standard_normal((2, *input_shape), np.float32)
    # A convolution's logits are either averaged over its feature map, or its kernel covers the map.
    has_feature_map = is_convolution and math.prod(input_shape[1:]) > 1
    pooling_choices = (True, False) if has_feature_map else (False,)
    for should_pool in pooling_choices:
        features = inputs
        if should_pool:
            features = inputs.mean(tuple(range(2, inputs.ndim)), keepdims=True)
        if features[0].size > MAX_FEATURES:
            continue
        layer = None
        with suppress(InvalidInputError):  # `head_graph` may reject the pooled shape
            layer = _measure_linear_layer(head_graph, inputs, features)
        if layer:
            graph.output = input_name
            if should_pool:
                graph.output = graph.add_node("GlobalAveragePool", graph.output)
            if len(input_shape) != 1:
                graph.output = graph.add_node("Flatten", graph.output, axis=1)
            graph.prune_unused()
            return layer
    return None


def _find_last_linear_layer(graph: MutableGraph) -> tuple[str, bool] | None:
    """Return the name of the last linear layer's float input, and whether the layer is a Conv."""
    producers = graph.get_producers()
    varying_names = graph.find_downstream_tensors(graph.inputs)
    tensor_name = graph.output
    while node := producers.get(tensor_name):
        tensor_name = next((name for name in node.input if name in varying_names), "")
        if node.op_type in _LINEAR_OP_TYPES:
            if node.op_type == "MatMulInteger" and tensor_name in producers:
                tensor_name = producers[tensor_name].input[0]
            return tensor_name, node.op_type == "Conv"
    return None


def _create_head_graph(graph: MutableGraph, input_name: str) -> MutableGraph:
    """Copy the part of `graph` after `input_name`, without its quantise-dequantise pairs."""
    head_graph = graph.copy()
    head_graph.nodes = [node for node in head_graph.nodes if input_name not in node.output]
    head_graph.inputs = {input_name: next(iter(graph.inputs.values()))}
    unquantised_names = {
        node.output[0]: node.input[0]
        for node in head_graph.nodes
        if node.op_type == "QuantizeLinear"
    }
    head_graph.replace_tensors(
        {
            node.output[0]: unquantised_names[node.input[0]]
            for node in head_graph.nodes
            if node.op_type == "DequantizeLinear" and node.input[0] in unquantised_names
        }
    )
    return head_graph


def _measure_linear_layer(
    head_graph: MutableGraph, inputs: Array, features: Array
) -> _WeightAndBias | None:
    """Return the layer that maps `features` to the logits for `inputs`, or None if none does."""

    def compute_logits(*batches: Array) -> list[Array]:
        outputs = (run[head_graph.output] for run in head_graph.run_batches(batches))
        return [output.reshape(len(output), -1) for output in outputs]

    expected, negated, bias = compute_logits(inputs, -inputs, np.zeros_like(inputs[:1]))
    tolerance = _LINEARITY_TOLERANCE * np.linalg.norm(expected - bias)
    if np.linalg.norm(expected + negated - 2 * bias) > tolerance:
        return None
    width = features[0].size
    responses = []
    for start in range(0, width, _IMPULSE_BATCH_SIZE):
        impulse_count = min(_IMPULSE_BATCH_SIZE, width - start)
        impulses = np.eye(impulse_count, width, start, np.float32) * _IMPULSE_AMPLITUDE
        responses += compute_logits(impulses.reshape(-1, *features.shape[1:]))
    weight = (np.concatenate(responses) - bias) / np.float32(_IMPULSE_AMPLITUDE)
    error = np.linalg.norm(features.reshape(len(features), -1) @ weight + bias - expected)
    return (weight.T, bias[0]) if error <= tolerance else None
