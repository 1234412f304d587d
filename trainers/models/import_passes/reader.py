"""Reads an ONNX file into a `MutableGraph`, with one output and float32 as the only float type."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, inliner, numpy_helper
from onnx.external_data_helper import load_external_data_for_model

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_MODEL_BYTES, MEBIBYTE
from opl.trainers.core.model import FEATURES_NAME, HEAD_BIAS, HEAD_WEIGHT, INPUT_NAME, Array
from opl.trainers.models.builder import OPSET_VERSION
from opl.trainers.models.export import LOGITS_TENSOR_NAME, SCORES_OUTPUT_NAME
from opl.trainers.models.import_passes.mutable_graph import (
    MutableGraph,
    TensorType,
    get_node_attribute,
)
from opl.trainers.models.recipes import MEAN_WEIGHT_NAME, STD_WEIGHT_NAME

_RESERVED_TENSOR_NAMES = frozenset(
    {
        INPUT_NAME,
        FEATURES_NAME,
        HEAD_WEIGHT,
        HEAD_BIAS,
        LOGITS_TENSOR_NAME,
        SCORES_OUTPUT_NAME,
        MEAN_WEIGHT_NAME,
        STD_WEIGHT_NAME,
    }
)
_STANDARD_DOMAINS = ("", "ai.onnx")
_CONVERTED_FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_LABEL_OUTPUT_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.STRING)
_IR_VERSION_TAG = b"\x08"  # the first byte of every ONNX file


def read_onnx_file(path: Path) -> onnx.ModelProto:
    """Parse the file at `path` and load its external data. The caller adds `path` to errors."""
    try:
        size_bytes = path.stat().st_size
        if size_bytes > MAX_MODEL_BYTES:
            raise InvalidInputError(
                f"the file is larger than {MAX_MODEL_BYTES // MEBIBYTE} MiB: got {size_bytes} bytes"
            )
        content = path.read_bytes()
    except OSError as error:
        raise InvalidInputError(error.strerror or str(error)) from error
    if not content:
        raise InvalidInputError("the file is empty")
    if not content.startswith(_IR_VERSION_TAG):
        raise InvalidInputError(f"not an ONNX file: the first bytes are {content[:4]!r}")
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise InvalidInputError(
            f"the ONNX file is truncated or damaged: cannot parse its {len(content)} bytes"
        ) from error
    if not (proto.graph.output and proto.opset_import):
        raise InvalidInputError(
            f"the ONNX file is truncated or damaged: it has {len(proto.graph.output)} outputs "
            f"and {len(proto.opset_import)} opsets, expected at least one of each"
        )
    try:
        load_external_data_for_model(proto, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise InvalidInputError(f"the external data file is missing or damaged: {cause}") from error
    return proto


def to_mutable_graph(proto: onnx.ModelProto) -> MutableGraph:
    """Convert `proto`, and keep only its first output whose type can hold scores."""
    if proto.functions:
        proto = inliner.inline_local_functions(proto)
    graph = proto.graph
    _validate_topological_order(graph)
    constants = {tensor.name: _read_tensor(tensor) for tensor in graph.initializer}
    inputs = {}
    for info in graph.input:
        if info.name not in constants:
            input_type = TensorType.from_value_info(info)
            element_type = _convert_element_type(input_type.element_type)
            inputs[info.name] = TensorType(element_type, input_type.shape)
    output = min(graph.output, key=_is_label_output)
    opset = max(
        (entry.version for entry in proto.opset_import if entry.domain in _STANDARD_DOMAINS),
        default=OPSET_VERSION,
    )
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = _read_constant_node(node)
        else:
            nodes.append(_copy_node(node))
    return MutableGraph(nodes, constants, inputs, output.name, opset)


def rename_reserved_tensors(graph: MutableGraph) -> None:
    """Add a prefix to each tensor name that could collide with one that opl generates."""

    def escape_name(name: str) -> str:
        is_reserved = name in _RESERVED_TENSOR_NAMES or name.startswith("opl.")
        return f"imported.{name}" if is_reserved else name

    for node in graph.nodes:
        node.input[:] = [escape_name(name) for name in node.input]
        node.output[:] = [escape_name(name) for name in node.output]
    graph.constants = {escape_name(name): value for name, value in graph.constants.items()}
    graph.inputs = {escape_name(name): input_type for name, input_type in graph.inputs.items()}
    graph.output = escape_name(graph.output)


def _validate_topological_order(graph: onnx.GraphProto) -> None:
    """Reject unordered nodes. Every pass relies on the order, and would never end on a cycle."""
    seen_names: set[str] = set()
    for node in graph.node:
        seen_names.update(node.input)
        if conflicting_names := seen_names.intersection(filter(None, node.output)):
            raise InvalidInputError(
                f"the graph is damaged: tensor {min(conflicting_names)!r:.80} is defined twice, "
                "or after its first use"
            )
        seen_names.update(node.output)


def _is_label_output(info: onnx.ValueInfoProto) -> bool:
    return TensorType.from_value_info(info).element_type in _LABEL_OUTPUT_TYPES


def _convert_element_type(element_type: int) -> int:
    return TensorProto.FLOAT if element_type in _CONVERTED_FLOAT_TYPES else element_type


def _read_tensor(tensor: TensorProto) -> Array:
    try:
        value = numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidInputError(f"tensor {tensor.name!r:.80} is truncated or damaged") from error
    return value.astype(np.float32) if tensor.data_type in _CONVERTED_FLOAT_TYPES else value


def _read_constant_node(node: onnx.NodeProto) -> Array:
    attribute = node.attribute[0]
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return _read_tensor(value)
    return np.asarray(value, np.float32 if "float" in attribute.name else None)


def _copy_node(node: onnx.NodeProto) -> onnx.NodeProto:
    """Copy `node` as float32, without the exporter's metadata, which is large and has paths."""
    domain = None if node.domain in _STANDARD_DOMAINS else node.domain
    node_copy = helper.make_node(node.op_type, node.input, node.output, domain=domain)
    node_copy.attribute.extend(node.attribute)
    for attribute in node_copy.attribute:
        if node.op_type == "Cast" and attribute.name == "to":
            attribute.i = _convert_element_type(get_node_attribute(node, "to"))
        elif attribute.HasField("t"):
            attribute.t.CopyFrom(numpy_helper.from_array(_read_tensor(attribute.t)))
    return node_copy
