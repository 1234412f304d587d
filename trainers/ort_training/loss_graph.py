"""Builds the graph that onnxruntime-training differentiates, from operators that it supports."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opl.trainers.core.model import FEATURES_NAME, HEAD_BIAS, HEAD_WEIGHT, Model
from opl.trainers.engines.graph import compute_same_padding
from opl.trainers.engines.step import FrozenPrefix
from opl.trainers.engines.symbolic.program import to_type_proto
from opl.trainers.engines.trace import GraphTrace, trace_trunk
from opl.trainers.models.builder import create_onnx_model
from opl.trainers.models.import_passes.mutable_graph import (
    MutableGraph,
    get_node_attribute,
    remove_node_attributes,
)
from opl.trainers.models.import_passes.reader import to_mutable_graph

_TARGETS_INPUT_NAME = "head.targets"


@dataclass(frozen=True)
class LossGraph:
    """A model that computes the loss and then the statistics in `statistic_names`.

    Its inputs are the prefix's outputs, the weights in `input_weight_names`, and the targets.
    """

    model: onnx.ModelProto
    input_weight_names: tuple[str, ...]
    statistic_names: tuple[str, ...]  # alternating means and variances


def build_loss_graph(
    model: Model,
    trained_names: tuple[str, ...],
    prefix: FrozenPrefix,
    batch_size: int,
    *,
    shared_statistics: bool,
) -> LossGraph:
    """Build the loss graph for `batch_size` outputs of `prefix`.

    Every shape is static, because onnxruntime-training's pooling gradients treat an unknown length
    as zero.
    """
    trace = trace_trunk(model.trunk, batch_size)
    graph = to_mutable_graph(onnx.load_from_string(model.trunk.graph))
    graph.namespace = "opl.loss"
    graph.constants |= model.weights
    # From the name of a running statistic to the tensor that has the batch's value for it.
    statistic_outputs: dict[str, str] = {}
    for node in graph.pop_nodes():
        if not set(node.output).isdisjoint(prefix.output_names):
            continue
        if len(node.output) == 1 and (value := trace[node.output[0]].value) is not None:
            graph.constants[node.output[0]] = np.asarray(value)
            continue
        if node.op_type == "BatchNormalization":
            is_trained = node.input[1] in trained_names
            statistic_outputs |= _decompose_batch_norm(
                graph, node, trace, is_trained=is_trained, shared_statistics=shared_statistics
            )
        elif node.op_type == "InstanceNormalization":
            norm = _NormDecomposer(graph, node, trace)
            norm.add_normalisation(*norm.add_moments())
        elif node.op_type in _DECOMPOSITIONS:
            _DECOMPOSITIONS[node.op_type](graph, node)
        else:
            _make_node_explicit(node, trace)
            graph.nodes.append(node)
        graph.nodes[-1].output[0] = node.output[0]

    logits = graph.add_node("Gemm", FEATURES_NAME, HEAD_WEIGHT, HEAD_BIAS, transB=1)
    graph.output = graph.add_node("SoftmaxCrossEntropyLoss", logits, _TARGETS_INPUT_NAME)
    graph.nodes[-1].output.append("head.log_scores")
    required_names = graph.find_upstream_tensors([graph.output, *statistic_outputs.values()])
    nodes = [node for node in graph.nodes if not required_names.isdisjoint(node.output)]
    for node in nodes:
        node.name = node.output[0]  # the gradient builder derives its nodes' names from these

    input_weight_names = tuple(statistic_outputs) if shared_statistics else ()
    inputs = [
        helper.make_value_info(name, to_type_proto(trace[name]))
        for name in (*prefix.output_names, *input_weight_names)
    ]
    inputs.append(
        helper.make_tensor_value_info(_TARGETS_INPUT_NAME, TensorProto.INT64, [batch_size])
    )
    outputs = [helper.make_tensor_value_info(graph.output, TensorProto.FLOAT, [])]
    outputs += [
        helper.make_value_info(output_name, to_type_proto(trace[statistic_name]))
        for statistic_name, output_name in statistic_outputs.items()
    ]
    initializers = [
        numpy_helper.from_array(graph.constants[name], name)
        for name in sorted(required_names.difference(input_weight_names))
        if name in graph.constants
    ]
    loss_model = create_onnx_model(helper.make_graph(nodes, "loss", inputs, outputs, initializers))
    return LossGraph(loss_model, input_weight_names, tuple(statistic_outputs))


def _make_node_explicit(node: onnx.NodeProto, trace: GraphTrace) -> None:
    """Give `node` the optional outputs and explicit attributes that its gradient depends on.

    With `auto_pad`, onnxruntime-training computes wrong gradients and reports no error.
    """
    if node.op_type == "LayerNormalization":
        node.output[1:] = [f"{node.output[0]}.mean", f"{node.output[0]}.gain"]
    if node.op_type == "GlobalMaxPool":
        node.op_type = "MaxPool"
        node.attribute.append(helper.make_attribute("kernel_shape", trace[node.input[0]].shape[2:]))
    auto_pad = get_node_attribute(node, "auto_pad")
    remove_node_attributes(node, "auto_pad")
    if auto_pad not in (b"SAME_UPPER", b"SAME_LOWER"):
        return
    kernel_shape = get_node_attribute(node, "kernel_shape") or trace[node.input[1]].shape[2:]
    dilations = get_node_attribute(node, "dilations", 1)
    dilated_kernel_shape = ((np.array(kernel_shape) - 1) * dilations + 1).tolist()
    input_shape = trace[node.input[0]].shape[2:]
    output_shape = trace[node.output[0]].shape[2:]
    strides = get_node_attribute(node, "strides", [1] * len(kernel_shape))
    axes = zip(input_shape, output_shape, dilated_kernel_shape, strides, strict=True)
    before, after = zip(*(compute_same_padding(auto_pad, *axis) for axis in axes), strict=True)
    remove_node_attributes(node, "pads")
    node.attribute.append(helper.make_attribute("pads", before + after))


class _NormDecomposer:
    """Writes a batch or instance normalisation as basic operators, with a choice of statistics."""

    def __init__(self, graph: MutableGraph, node: onnx.NodeProto, trace: GraphTrace) -> None:
        self._graph = graph
        self._node = node
        self._spatial_axes = list(range(2, trace[node.input[0]].rank))

    def reshape_per_channel(self, name: str) -> str:
        """Reshape the vector `name` to broadcast along the channel axis."""
        shape = self._graph.add_constant([-1, *(1 for _ in self._spatial_axes)], np.int64)
        return self._graph.add_node("Reshape", name, shape)

    def add_moments(self, *extra_axes: int) -> tuple[str, str]:
        """Add the input's mean and variance over `extra_axes` and the spatial axes."""
        add_node = self._graph.add_node
        x = self._node.input[0]
        axes = [*extra_axes, *self._spatial_axes]
        mean = add_node("ReduceMean", x, axes=axes)
        centred = add_node("Sub", x, mean)
        return mean, add_node("ReduceMean", add_node("Mul", centred, centred), axes=axes)

    def add_normalisation(self, mean: str, variance: str) -> None:
        add_node = self._graph.add_node
        x, scale, bias = self._node.input[:3]
        epsilon = self._graph.add_constant(get_node_attribute(self._node, "epsilon", 1e-5))
        channel_scale = self.reshape_per_channel(scale)
        gain = add_node("Div", channel_scale, add_node("Sqrt", add_node("Add", variance, epsilon)))
        scaled = add_node("Mul", add_node("Sub", x, mean), gain)
        add_node("Add", scaled, self.reshape_per_channel(bias))


def _decompose_batch_norm(
    graph: MutableGraph,
    node: onnx.NodeProto,
    trace: GraphTrace,
    *,
    is_trained: bool,
    shared_statistics: bool,
) -> dict[str, str]:
    """Add a BatchNormalization. If `is_trained`, return the tensors of the batch's statistics."""
    norm = _NormDecomposer(graph, node, trace)
    moments = norm.reshape_per_channel(node.input[3]), norm.reshape_per_channel(node.input[4])
    statistic_outputs = {}
    if is_trained:
        batch_moments = norm.add_moments(0)
        for name, moment in zip(node.input[3:], batch_moments, strict=True):
            flat_shape = graph.add_constant([-1], np.int64)
            statistic_outputs[name] = graph.add_node("Reshape", moment, flat_shape)
        if not shared_statistics:
            moments = batch_moments
    norm.add_normalisation(*moments)
    return statistic_outputs


def _add_hard_sigmoid(graph: MutableGraph, x: str, alpha: float, beta: float) -> str:
    scaled = graph.add_node("Mul", x, graph.add_constant(alpha))
    shifted = graph.add_node("Add", scaled, graph.add_constant(beta))
    return graph.add_node("Clip", shifted, graph.add_constant(0), graph.add_constant(1))


def _decompose_hard_sigmoid(graph: MutableGraph, node: onnx.NodeProto) -> str:
    alpha = get_node_attribute(node, "alpha", 0.2)
    beta = get_node_attribute(node, "beta", 0.5)
    return _add_hard_sigmoid(graph, node.input[0], alpha, beta)


def _decompose_hard_swish(graph: MutableGraph, node: onnx.NodeProto) -> str:
    x = node.input[0]
    return graph.add_node("Mul", x, _add_hard_sigmoid(graph, x, 1 / 6, 0.5))


def _decompose_elu(graph: MutableGraph, node: onnx.NodeProto) -> str:
    positive_part = graph.add_node("Relu", node.input[0])
    exponential = graph.add_node("Exp", graph.add_node("Sub", node.input[0], positive_part))
    negative_part = graph.add_node("Sub", exponential, graph.add_constant(1))
    alpha = graph.add_constant(get_node_attribute(node, "alpha", 1))
    return graph.add_node("Add", positive_part, graph.add_node("Mul", negative_part, alpha))


def _decompose_prelu(graph: MutableGraph, node: onnx.NodeProto) -> str:
    x, slope = node.input
    positive_part = graph.add_node("Relu", x)
    negative_part = graph.add_node("Sub", x, positive_part)
    return graph.add_node("Add", positive_part, graph.add_node("Mul", negative_part, slope))


def _decompose_reciprocal(graph: MutableGraph, node: onnx.NodeProto) -> str:
    return graph.add_node("Div", graph.add_constant(1), node.input[0])


# The operators for which onnxruntime-training has no gradient.
_DECOMPOSITIONS: dict[str, Callable[[MutableGraph, onnx.NodeProto], str]] = {
    "Elu": _decompose_elu,
    "HardSigmoid": _decompose_hard_sigmoid,
    "HardSwish": _decompose_hard_swish,
    "PRelu": _decompose_prelu,
    "Reciprocal": _decompose_reciprocal,
}
