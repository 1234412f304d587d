"""Exports a model as one standard ONNX file, and restores it exactly from such a file."""

import base64
import hashlib
import json

import onnx
from onnx import TensorProto, helper, numpy_helper

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import (
    FEATURES_NAME,
    HEAD_BIAS,
    HEAD_WEIGHT,
    Architecture,
    ImageView,
    Model,
    Trunk,
)
from opl.trainers.core.serialization import build_validated_head, pack_arrays, unpack_arrays
from opl.trainers.models.builder import create_weight_info

SCORES_OUTPUT_NAME = "scores"
LOGITS_TENSOR_NAME = "head.logits"
LABELS_METADATA_KEY = "labels"

_ARCHITECTURE_METADATA_KEY = "opl.architecture"
_BOUNDS_METADATA_KEY = "opl.region"
_TRUNK_METADATA_KEY = "opl.trunk"  # the trunk graph's initializer count and SHA-256


def export_model(model: Model) -> bytes:
    """Return an ONNX file whose outputs are `scores` (a softmax) and `features`."""
    trunk = model.trunk
    labels = model.head.labels
    if not labels:
        raise InvalidInputError(
            f"cannot export model {trunk.architecture.name}, which has not learned any label yet"
        )
    proto = onnx.load_from_string(trunk.graph)
    graph = proto.graph
    helper.set_model_props(proto, _build_metadata(model, constant_count=len(graph.initializer)))

    weights = model.weights
    weight_names = [*(info.name for info in graph.input[1:]), HEAD_WEIGHT, HEAD_BIAS]
    del graph.input[1:]
    for name in weight_names:
        graph.initializer.append(numpy_helper.from_array(weights[name], name))

    head_inputs = [FEATURES_NAME, HEAD_WEIGHT, HEAD_BIAS]
    graph.node.append(helper.make_node("Gemm", head_inputs, [LOGITS_TENSOR_NAME], transB=1))
    graph.node.append(
        helper.make_node("Softmax", [LOGITS_TENSOR_NAME], [SCORES_OUTPUT_NAME], axis=1)
    )
    scores_info = helper.make_tensor_value_info(
        SCORES_OUTPUT_NAME, TensorProto.FLOAT, ["batch", len(labels)]
    )
    graph.output.insert(0, scores_info)
    content: bytes = proto.SerializeToString()
    return content


def _build_metadata(model: Model, constant_count: int) -> dict[str, str]:
    trunk = model.trunk
    metadata = {
        LABELS_METADATA_KEY: json.dumps(model.head.labels, ensure_ascii=False),
        "recipe": trunk.architecture.recipe.model_dump_json(),
        _ARCHITECTURE_METADATA_KEY: trunk.architecture.model_dump_json(),
        _TRUNK_METADATA_KEY: f"{constant_count} {hashlib.sha256(trunk.graph).hexdigest()}",
    }
    if trunk.architecture.recipe.kind == "image":
        metadata["preprocessing"] = describe_preprocessing(trunk.architecture)
    if bounds := model.head.bounds:
        metadata[_BOUNDS_METADATA_KEY] = base64.b64encode(pack_arrays(bounds.get_arrays())).decode()
    if trunk.tokenizer:
        metadata["tokenizer"] = trunk.tokenizer.decode()
    return metadata


def describe_preprocessing(architecture: Architecture) -> str:
    """Say what a program must do to an image before the exported graph can classify it."""
    height, width, _ = architecture.recipe.shape
    size = f"{width}×{height} pixels"
    view = architecture.view or ImageView()
    if architecture.recipe.framing == "centre":
        return f"Crop the largest centred part with the aspect ratio of {size}, and resize it."
    area = "the whole image"
    if view.region:
        fractions = ", ".join(f"{fraction:.3f}" for fraction in view.region)
        area = f"the region [{fractions}] (left, top, right and bottom, from 0 to 1)"
    if view.subject == "frame":
        return f"Resize {area} to {size}."
    return (
        f"Find what differs from the fixed camera's background in {area}, crop a square about it,"
        f" and resize that to {size}. For an empty frame, set every pixel to 128."
        " This file holds no background."
    )


def restore_exported_model(proto: onnx.ModelProto) -> Model | None:
    """Invert `export_model`, or return None for a file that another tool wrote or changed."""
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    try:
        count_text, expected_graph_hash = metadata[_TRUNK_METADATA_KEY].split()
        constant_count = int(count_text)
        architecture = Architecture.model_validate_json(metadata[_ARCHITECTURE_METADATA_KEY])
        weight_tensors = proto.graph.initializer[constant_count:]
        weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in weight_tensors}
        head_arrays = {"weight": weights.pop(HEAD_WEIGHT), "bias": weights.pop(HEAD_BIAS)}
        if _BOUNDS_METADATA_KEY in metadata:
            head_arrays |= unpack_arrays(base64.b64decode(metadata[_BOUNDS_METADATA_KEY]))
        head = build_validated_head(metadata[LABELS_METADATA_KEY], head_arrays, architecture.width)
    except (InvalidInputError, KeyError, TypeError, ValueError):
        return None
    graph = helper.make_graph(
        proto.graph.node[:-2],  # without the head's Gemm and Softmax
        proto.graph.name,
        [*proto.graph.input, *(create_weight_info(name, value) for name, value in weights.items())],
        proto.graph.output[1:],
        proto.graph.initializer[:constant_count],
    )
    trunk_graph = helper.make_model(
        graph, ir_version=proto.ir_version, opset_imports=proto.opset_import
    ).SerializeToString()
    if hashlib.sha256(trunk_graph).hexdigest() != expected_graph_hash:
        return None
    tokenizer = metadata.get("tokenizer", "").encode()
    return Model(Trunk(architecture, trunk_graph, weights, tokenizer), head)
