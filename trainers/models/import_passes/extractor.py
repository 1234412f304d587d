"""Recognises an ONNX file that outputs features instead of scores, and pools them to a vector."""

import math
import re
from collections.abc import Iterator

import onnx

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_LABELS
from opl.trainers.core.model import MAX_FULL_SCATTER_WIDTH, Recipe
from opl.trainers.models.import_passes.input_adapter import add_token_pooling, create_probe_batch
from opl.trainers.models.import_passes.mutable_graph import (
    MutableGraph,
    PartialShape,
    get_node_attribute,
)

_FEATURE_NAME_PATTERN = re.compile("feat|emb|hidden|pool|latent", re.IGNORECASE)
_SCORE_NAME_PATTERN = re.compile("logit|score|prob|class|label", re.IGNORECASE)
_SCORE_OP_TYPES = frozenset({"Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "ZipMap", "Normalizer"})
_LINEAR_OP_TYPES = frozenset({"Conv", "ConvInteger", "Gemm", "MatMul", "MatMulInteger"})
_NONLINEAR_OP_TYPES = frozenset(
    {"Relu", "LeakyRelu", "Clip", "HardSwish", "Tanh", "Erf", "Gelu", "LayerNormalization"}
)
_CHANNELS_FIRST_OP_TYPES = frozenset({"Conv", "ConvInteger", "QLinearConv"})
_CHANNELS_LAST_OP_TYPES = frozenset({"MatMul", "MatMulInteger", "LayerNormalization"})
_FEATURE_WIDTH_MULTIPLE = 32  # layer widths are such multiples, and label counts seldom are
_MIN_FEATURE_WIDTH = 12
_IMAGENET_LABEL_COUNT = 1000


def is_feature_extractor(graph: MutableGraph, output_shape: PartialShape) -> bool:
    """Return whether the output of `graph`, which names no labels, is features and not scores.

    `output_shape` is the shape of one sample's output, as the file declares it.
    """
    if sum(length != 1 for length in output_shape) > 1:
        return True
    deciding_op_types = _SCORE_OP_TYPES | _LINEAR_OP_TYPES | _NONLINEAR_OP_TYPES
    op_types = (node.op_type for node in _iter_ancestors(graph))
    last_op_type = next((op_type for op_type in op_types if op_type in deciding_op_types), "")
    if last_op_type in _SCORE_OP_TYPES or _SCORE_NAME_PATTERN.search(graph.output):
        return False
    width = math.prod(length or 1 for length in output_shape)
    if last_op_type in _NONLINEAR_OP_TYPES and width >= _MIN_FEATURE_WIDTH:
        return width != _IMAGENET_LABEL_COUNT  # SqueezeNet's scores follow a ReLU
    # An exporter's automatic name, such as /classifier/pool/Add_output_0, says nothing.
    has_feature_name = "/" not in graph.output and _FEATURE_NAME_PATTERN.search(graph.output)
    return bool(has_feature_name) or width > MAX_LABELS + 1 or not width % _FEATURE_WIDTH_MULTIPLE


def pool_features(graph: MutableGraph, recipe: Recipe) -> int:
    """Reduce the output of `graph` to one vector for each sample, and return its width.

    Positions are averaged. For sound and series, their standard deviation follows the mean.
    """
    batch = create_probe_batch(recipe, 2)
    output = graph.compute_output(batch)
    if output.dtype.kind != "f":
        raise InvalidInputError(f"the graph's output must be floating-point, got {output.dtype}")
    if recipe.kind == "text" and output.ndim == 3:
        add_token_pooling(graph)
        return int(output.shape[-1])
    width = int(output[0].size)
    if width != max(output.shape[1:], default=1):
        channel_axis = _find_channel_axis(graph, output.ndim)
        width = int(output.shape[channel_axis])
        axes = [axis for axis in range(1, output.ndim) if axis != channel_axis]
        positions = graph.output
        graph.output = graph.add_node("ReduceMean", positions, axes=axes)
        if recipe.kind != "image" and 2 * width <= MAX_FULL_SCATTER_WIDTH:
            offsets = graph.add_node("Sub", positions, graph.output)
            variance = graph.add_node(
                "ReduceMean", graph.add_node("Mul", offsets, offsets), axes=axes
            )
            deviation = graph.add_node(
                "Sqrt", graph.add_node("Add", variance, graph.add_constant(1e-12))
            )
            graph.output = graph.add_node("Concat", graph.output, deviation, axis=channel_axis)
            width *= 2
    graph.output = graph.add_node("Flatten", graph.output, axis=1)
    return width


def _find_channel_axis(graph: MutableGraph, rank: int) -> int:
    """Follow the channel axis from the last layer, through any transposition, to the output."""
    source_axes = list(range(rank))  # of each output axis, in the tensor that the search reached
    for node in _iter_ancestors(graph):
        if node.op_type in _CHANNELS_FIRST_OP_TYPES:
            return source_axes.index(1)
        if node.op_type in _CHANNELS_LAST_OP_TYPES:
            return source_axes.index(rank - 1)
        if node.op_type == "Transpose":
            permutation = get_node_attribute(node, "perm", [])
            if len(permutation) == rank:
                source_axes = [permutation[axis] for axis in source_axes]
    return rank - 1


def _iter_ancestors(graph: MutableGraph) -> Iterator[onnx.NodeProto]:
    """Yield the nodes on one path from the output back to the input."""
    producers = graph.get_producers()
    varying_names = graph.find_downstream_tensors(graph.inputs)
    tensor_name = graph.output
    while node := producers.get(tensor_name):
        yield node
        tensor_name = next((name for name in node.input if name in varying_names), "")
