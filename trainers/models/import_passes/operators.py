"""Rewrites a graph in the standard operators of `OPSET_VERSION`, the only ones engines support."""

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import version_converter

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.models.builder import OPSET_VERSION
from opl.trainers.models.import_passes.mutable_graph import (
    MutableGraph,
    get_node_attribute,
    remove_node_attributes,
)
from opl.trainers.models.import_passes.reader import to_mutable_graph
from opl.trainers.models.validation import get_operator_error

_MIN_OPSET_VERSION = 7
_EXPORT_ADVICE = f"export the model with opset {OPSET_VERSION}"


def standardise_operators(graph: MutableGraph) -> None:
    """Convert `graph` to `OPSET_VERSION`. Raise `InvalidInputError` for an unsupported operator."""
    if graph.opset < _MIN_OPSET_VERSION:
        raise InvalidInputError(
            f"the graph uses opset {graph.opset}; "
            f"export the model with opset {_MIN_OPSET_VERSION} or later"
        )
    _apply_rewrite_rules(graph)
    for node in graph.nodes:
        if node.op_type == "BatchNormalization":  # the engine selects batch or running statistics
            remove_node_attributes(node, "training_mode")
            del node.output[1:]
        if node.domain == "ai.onnx.ml":
            raise InvalidInputError(f"operator {node.op_type:.80} cannot learn from gradients")
        if message := get_operator_error(node, max(graph.opset, OPSET_VERSION)):
            raise InvalidInputError(message)
    if graph.opset < OPSET_VERSION:
        _upgrade_graph(graph)
    elif graph.opset > OPSET_VERSION:
        for node in graph.nodes:
            _downgrade_node(graph, node)
    graph.opset = OPSET_VERSION


def _apply_rewrite_rules(graph: MutableGraph) -> None:
    replacements: dict[str, str] = {}
    for node in graph.pop_nodes():
        if node.op_type in _REWRITE_RULES:
            replacement = _REWRITE_RULES[node.op_type](graph, node)
            # The logits replace both the label and the scores of a LinearClassifier.
            output_names = node.output if node.op_type == "LinearClassifier" else node.output[:1]
            replacements.update(dict.fromkeys(output_names, replacement))
        else:
            graph.nodes.append(node)
    graph.replace_tensors(replacements)


def _upgrade_graph(graph: MutableGraph) -> None:
    try:
        model = version_converter.convert_version(
            graph.to_onnx_model(graph.inputs, [graph.output]), OPSET_VERSION
        )
    except (
        RuntimeError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        cause = str(error).strip().splitlines()[0].split("failed: ")[-1]
        raise InvalidInputError(
            f"cannot convert the graph from opset {graph.opset} to {OPSET_VERSION}: {cause:.300}"
        ) from error
    converted = to_mutable_graph(model)
    graph.nodes = converted.nodes
    graph.constants.update(converted.constants)


def _downgrade_node(graph: MutableGraph, node: onnx.NodeProto) -> None:
    """Convert `node` from a newer opset, as onnx's converter cannot for those PyTorch writes."""
    if message := get_operator_error(node, OPSET_VERSION):
        raise InvalidInputError(f"{message}; {_EXPORT_ADVICE}")
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and node.input[1:]:
        if node.input[1]:
            axes = _evaluate_reduction_axes(graph, node).ravel().tolist()
            if axes:
                node.attribute.append(onnx.helper.make_attribute("axes", axes))
        del node.input[1:]
    if node.op_type == "Split":  # which gives equal parts with or without this attribute
        remove_node_attributes(node, "num_outputs")
    target_attributes = onnx.defs.get_schema(node.op_type, OPSET_VERSION).attributes
    source_attributes = onnx.defs.get_schema(node.op_type, graph.opset).attributes
    for name in [attribute.name for attribute in node.attribute]:
        if name in target_attributes:
            continue
        value = get_node_attribute(node, name)
        is_default = name in source_attributes and value == onnx.helper.get_attribute_value(
            source_attributes[name].default_value
        )
        if not (is_default or (name == "dilations" and set(value) == {1})):
            raise InvalidInputError(
                f"attribute {name!r:.80} of operator {node.op_type} is not supported; "
                f"{_EXPORT_ADVICE}"
            )
        remove_node_attributes(node, name)


def _evaluate_reduction_axes(graph: MutableGraph, node: onnx.NodeProto) -> Array:
    """Return the value of the second input of `node`, which must depend only on constants."""
    name = node.input[1]
    if name in graph.constants:
        return graph.constants[name]
    if name in graph.find_downstream_tensors(graph.inputs, stop_op_types=()):
        raise InvalidInputError(
            f"the axes of operator {node.op_type} depend on the input; {_EXPORT_ADVICE}"
        )
    unused_input = dict(list(graph.inputs.items())[:1])  # running a graph requires exactly one
    subgraph = MutableGraph(graph.nodes, graph.constants, unused_input, name)
    subgraph.prune_unused()
    return subgraph.compute_output(np.zeros(1, np.float32))


def _rewrite_dropout(_graph: MutableGraph, node: onnx.NodeProto) -> str:
    """Bypass the node, because features must be deterministic."""
    return str(node.input[0])


def _rewrite_gelu(graph: MutableGraph, node: onnx.NodeProto) -> str:
    add_node, add_constant = graph.add_node, graph.add_constant
    operand = node.input[0]
    if get_node_attribute(node, "approximate") == b"tanh":
        cube = add_node("Mul", add_node("Mul", operand, operand), operand)
        polynomial = add_node("Add", operand, add_node("Mul", cube, add_constant(0.044715)))
        gate = add_node("Tanh", add_node("Mul", polynomial, add_constant(math.sqrt(2 / math.pi))))
    else:
        gate = add_node("Erf", add_node("Div", operand, add_constant(math.sqrt(2))))
    gated = add_node("Mul", operand, add_node("Add", gate, add_constant(1)))
    return add_node("Mul", gated, add_constant(0.5))


def _rewrite_mish(graph: MutableGraph, node: onnx.NodeProto) -> str:
    gate = graph.add_node("Tanh", graph.add_node("Softplus", node.input[0]))
    return graph.add_node("Mul", node.input[0], gate)


def _rewrite_erfc(graph: MutableGraph, node: onnx.NodeProto) -> str:
    """Rewrite Erfc, which Keras exports for GELU although ONNX has no such operator."""
    return graph.add_node("Sub", graph.add_constant(1), graph.add_node("Erf", node.input[0]))


def _rewrite_linear_classifier(graph: MutableGraph, node: onnx.NodeProto) -> str:
    bias = np.array(get_node_attribute(node, "intercepts"))
    weight = np.reshape(get_node_attribute(node, "coefficients"), (len(bias), -1))
    if len(bias) == 2 and get_node_attribute(node, "post_transform") == b"LOGISTIC":
        weight, bias = weight / 2, bias / 2  # the logits are z and -z, whose softmax is sigmoid(2z)
    return graph.add_node(
        "Gemm", node.input[0], graph.add_constant(weight), graph.add_constant(bias), transB=1
    )


def _rewrite_scaler(graph: MutableGraph, node: onnx.NodeProto) -> str:
    offset = graph.add_constant(get_node_attribute(node, "offset", 0))
    centred = graph.add_node("Sub", node.input[0], offset)
    return graph.add_node("Mul", centred, graph.add_constant(get_node_attribute(node, "scale", 1)))


def _rewrite_image_scaler(graph: MutableGraph, node: onnx.NodeProto) -> str:
    """Rewrite ImageScaler, which converters from Core ML write although ONNX has removed it."""
    scale = graph.add_constant(get_node_attribute(node, "scale", 1))
    bias = graph.add_constant(np.reshape(get_node_attribute(node, "bias", 0), (-1, 1, 1)))
    return graph.add_node("Add", graph.add_node("Mul", node.input[0], scale), bias)


def _rewrite_imputer(graph: MutableGraph, node: onnx.NodeProto) -> str:
    operand = node.input[0]
    missing_value = get_node_attribute(node, "replaced_value_float", 0.0)
    if math.isnan(missing_value):
        missing_mask = graph.add_node("IsNaN", operand)
    else:
        missing_mask = graph.add_node("Equal", operand, graph.add_constant(missing_value))
    imputed_values = graph.add_constant(get_node_attribute(node, "imputed_value_floats"))
    return graph.add_node("Where", missing_mask, imputed_values, operand)


def _rewrite_array_feature_extractor(graph: MutableGraph, node: onnx.NodeProto) -> str:
    return graph.add_node("Gather", *node.input, axis=1)


# Each rule appends the equivalent of a node to the graph, and returns the name of the output.
_REWRITE_RULES: dict[str, Callable[[MutableGraph, onnx.NodeProto], str]] = {
    "Dropout": _rewrite_dropout,
    "Gelu": _rewrite_gelu,
    "Mish": _rewrite_mish,
    "Erfc": _rewrite_erfc,
    "LinearClassifier": _rewrite_linear_classifier,
    "Scaler": _rewrite_scaler,
    "ImageScaler": _rewrite_image_scaler,
    "Imputer": _rewrite_imputer,
    "ArrayFeatureExtractor": _rewrite_array_feature_extractor,
}
