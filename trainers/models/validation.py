"""Validates a trunk from a peer or a file, which may be malformed, before an engine loads it."""

from collections import Counter

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, TensorProto

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_GRAPH_BYTES, MAX_GRAPH_NODES, MAX_MODEL_BYTES, MEBIBYTE
from opl.trainers.core.model import FEATURES_NAME, HEAD_BIAS, HEAD_WEIGHT, INPUT_NAME, Trunk
from opl.trainers.data.transforms import DecodeTarget
from opl.trainers.engines.graph import DIVISOR_ATTRIBUTES
from opl.trainers.models.builder import OPSET_VERSION, create_input_info, create_weight_info
from opl.trainers.models.recipes import format_shape

_SUBGRAPH_ATTRIBUTE_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def validate_trunk(trunk: Trunk) -> None:
    """Raise `InvalidInputError` unless `trunk` is consistent, within limits and safe to load."""
    DecodeTarget(trunk.architecture.recipe)  # rejects a recipe that no reader can produce
    _validate_weights(trunk)
    _validate_tokenizer(trunk)
    model = _parse_graph(trunk.graph)
    _validate_operators(model)
    _validate_tensor_storage(model.graph)
    _validate_inputs_and_outputs(trunk, model.graph)
    _validate_shapes(trunk, model)
    _validate_architecture(trunk, model.graph)


def get_operator_error(node: onnx.NodeProto, opset: int) -> str:
    """Return the reason why opl does not run `node`, or an empty string if it is supported."""
    subject = f"operator {node.op_type!r:.80}"
    if any(attribute.type in _SUBGRAPH_ATTRIBUTE_TYPES for attribute in node.attribute):
        return f"{subject} contains a subgraph, which opl does not run"
    for attribute in node.attribute:
        if attribute.name in DIVISOR_ATTRIBUTES:
            min_value = min(attribute.ints, default=attribute.i)
            if min_value < 1:
                return f"{subject} has {attribute.name} below 1: got {min_value}"
    try:
        onnx.defs.get_schema(node.op_type, opset)
    except (onnx.defs.SchemaError, TypeError):
        return f"{subject} is not in the standard ONNX opset {opset}"
    if node.domain:
        return f"{subject} of domain {node.domain!r:.80} is not standard"
    return ""


def _validate_weights(trunk: Trunk) -> None:
    weight_bytes = sum(value.nbytes for value in trunk.weights.values())
    size_bytes = len(trunk.graph) + len(trunk.tokenizer) + weight_bytes
    if size_bytes > MAX_MODEL_BYTES:
        raise InvalidInputError(
            f"the model is larger than {MAX_MODEL_BYTES // MEBIBYTE} MiB: got {size_bytes} bytes"
        )
    for name, value in trunk.weights.items():
        if value.dtype != np.float32 and value.dtype.kind not in "iub":
            raise InvalidInputError(
                f"weight {name!r:.80} is of type {value.dtype}, expected float32, integer or bool"
            )
        if not np.isfinite(value).all():
            raise InvalidInputError(f"weight {name!r:.80} has values that are not finite")


def _validate_tokenizer(trunk: Trunk) -> None:
    kind = trunk.architecture.recipe.kind
    if kind == "text" and not trunk.tokenizer:
        raise InvalidInputError("a model for text data needs a tokenizer, got none")
    if kind != "text" and trunk.tokenizer:
        raise InvalidInputError(
            f"a model for {kind} data must have no tokenizer, got {len(trunk.tokenizer)} bytes"
        )


def _parse_graph(content: bytes) -> onnx.ModelProto:
    if len(content) > MAX_GRAPH_BYTES:
        raise InvalidInputError(
            f"the graph is larger than {MAX_GRAPH_BYTES // MEBIBYTE} MiB: got {len(content)} bytes"
        )
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise InvalidInputError(
            f"the graph is not valid ONNX: cannot parse its {len(content)} bytes"
        ) from error


def _validate_operators(model: onnx.ModelProto) -> None:
    nodes = model.graph.node
    if len(nodes) > MAX_GRAPH_NODES:
        raise InvalidInputError(
            f"the graph has more than {MAX_GRAPH_NODES} operators: got {len(nodes)}"
        )
    opsets = [(opset.domain, opset.version) for opset in model.opset_import]
    if opsets != [("", OPSET_VERSION)]:
        raise InvalidInputError(
            f"the graph must import only the standard ONNX opset {OPSET_VERSION}, "
            f"got {opsets!r:.80}"
        )
    if model.functions or model.training_info:
        raise InvalidInputError(
            f"the graph defines {len(model.functions)} functions and "
            f"{len(model.training_info)} training graphs, expected none"
        )
    for node in nodes:
        if message := get_operator_error(node, OPSET_VERSION):
            raise InvalidInputError(message)


def _validate_tensor_storage(graph: onnx.GraphProto) -> None:
    """Reject sparse tensors, and external data, which would make the runtime open local files."""
    tensors = list(graph.initializer)
    sparse_count = len(graph.sparse_initializer)
    for node in graph.node:
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.tensors]
            sparse_count += attribute.HasField("sparse_tensor") + len(attribute.sparse_tensors)
    if sparse_count:
        raise InvalidInputError(f"the graph has {sparse_count} sparse tensors, expected none")
    for tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL or tensor.external_data:
            raise InvalidInputError(
                f"tensor {tensor.name!r:.80} refers to external data, which is not supported"
            )


def _validate_inputs_and_outputs(trunk: Trunk, graph: onnx.GraphProto) -> None:
    recipe = trunk.architecture.recipe
    input_types = {info.name: info.type for info in graph.input}
    is_input_first = bool(graph.input) and graph.input[0].name == INPUT_NAME
    if not is_input_first or input_types.pop(INPUT_NAME) != create_input_info(recipe).type:
        raise InvalidInputError(
            f"the graph's first input does not match its recipe: expected {INPUT_NAME!r} with "
            f"{recipe.kind} samples of shape {format_shape(recipe.shape)}"
        )
    for name in (*input_types, *trunk.weights):
        if name not in trunk.weights:
            raise InvalidInputError(f"the weight for graph input {name!r:.80} is missing")
        if name in (HEAD_WEIGHT, HEAD_BIAS):
            raise InvalidInputError(f"the trunk has weight {name!r}, which belongs to the head")
        value = trunk.weights[name]
        if input_types.get(name) != create_weight_info(name, value).type:
            raise InvalidInputError(
                f"weight {name!r:.80} ({value.dtype} of shape {value.shape!s:.80}) "
                "matches no graph input"
            )
    output_names = [info.name for info in graph.output]
    if output_names != [FEATURES_NAME]:
        raise InvalidInputError(
            f"the graph's only output must be {FEATURES_NAME!r}, got {output_names!r:.80}"
        )


def _validate_shapes(trunk: Trunk, model: onnx.ModelProto) -> None:
    try:
        onnx.checker.check_model(model)
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InvalidInputError(f"the graph is not valid ONNX: {cause:.300}") from error
    width = trunk.architecture.width
    output_type = inferred.graph.output[0].type.tensor_type
    shape = tuple(dimension.dim_value for dimension in output_type.shape.dim)  # 0 if dynamic
    if output_type.elem_type != TensorProto.FLOAT or shape != (0, width):
        raise InvalidInputError(
            f"the graph does not give {width} features as float32 for each sample of any batch: "
            f"got shape {format_shape(shape):.80} and ONNX element type {output_type.elem_type}"
        )


def _validate_architecture(trunk: Trunk, graph: onnx.GraphProto) -> None:
    architecture = trunk.architecture
    weight_names = [name for block in architecture.blocks for name in block.weights]
    weight_names += [name for pair in architecture.statistics for name in pair]
    for name in weight_names:
        if name not in trunk.weights or trunk.weights[name].dtype != np.float32:
            raise InvalidInputError(
                f"the architecture names {name!r:.80}, which is not a float32 weight"
            )
    for subject, names in (("weight", weight_names), ("block", architecture.block_names)):
        for name, count in Counter(names).items():
            if count > 1:
                raise InvalidInputError(
                    f"the architecture lists {subject} {name!r:.80} {count} times, expected once"
                )
    batch_norm_statistics = {
        tuple(node.input[3:]) for node in graph.node if node.op_type == "BatchNormalization"
    }
    for mean_name, variance_name in architecture.statistics:
        if (mean_name, variance_name) not in batch_norm_statistics:
            raise InvalidInputError(
                f"statistics {mean_name!r:.80} and {variance_name!r:.80} belong to no BatchNorm"
            )
        if (trunk.weights[variance_name] < 0).any():
            raise InvalidInputError(f"variance {variance_name!r:.80} has negative values")
