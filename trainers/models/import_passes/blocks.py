"""Selects the trainable constants of a graph, and groups them into blocks."""

from collections.abc import Iterable

import numpy as np
import onnx

from opl.trainers.core.model import Array
from opl.trainers.engines.rules import DIFFERENTIABLE_OP_TYPES
from opl.trainers.models.import_passes.mutable_graph import SHAPE_ONLY_OP_TYPES, MutableGraph

_MAX_BLOCK_COUNT = 6
_MIN_MASK_MAGNITUDE = 1e4  # a constant this large is an attention mask, not a weight

# By operator, the indices of the inputs that hold a layer's weights.
_LAYER_WEIGHT_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), (1, 2)),
    **dict.fromkeys(("Gemm", "MatMul", "Einsum"), (0, 1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1,)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (3,)),
    **dict.fromkeys(("Gather", "DequantizeLinear"), (0,)),
}
_NORMALISATION_OP_TYPES = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")
# The same, including the operators that only scale and shift.
_WEIGHT_INPUTS: dict[str, tuple[int, ...]] = {
    **_LAYER_WEIGHT_INPUTS,
    **dict.fromkeys(_NORMALISATION_OP_TYPES, (1, 2)),
    "PRelu": (1,),
}
# After the first layer, these apply biases, scales and class tokens. Before it, they scale inputs.
_ARITHMETIC_OP_TYPES = ("Add", "Sub", "Mul", "Div", "Sum", "Concat")
# These are piecewise constant, so they need no gradient rule and freeze nothing.
_ZERO_GRADIENT_OP_TYPES = (
    SHAPE_ONLY_OP_TYPES
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"IsNaN", "IsInf", "ArgMax", "ArgMin"}
)


def untie_weights(graph: MutableGraph) -> None:
    """Give each use of a deduplicated normalisation weight or uniform constant its own copy.

    Exporters store equal tensors once, but two biases that are both zero must train independently.
    """
    used_names = set()
    for node in graph.nodes:
        for input_index, name in enumerate(node.input):
            value = graph.constants.get(name)
            if value is None or value.dtype != np.float32 or not value.size:
                continue
            if name in used_names and (
                node.op_type in _NORMALISATION_OP_TYPES or value.min() == value.max()
            ):
                node.input[input_index] = graph.add_constant(value)
            used_names.add(name)


def find_blocks(graph: MutableGraph) -> tuple[list[list[str]], str]:
    """Return each block's weight names, from input to output, and `Architecture.frozen`."""
    weight_names = _find_weights(graph)
    weight_dependants = graph.find_downstream_tensors(weight_names, _ZERO_GRADIENT_OP_TYPES)
    supported_op_types = {*DIFFERENTIABLE_OP_TYPES, *_ZERO_GRADIENT_OP_TYPES}
    non_differentiable_nodes = [
        node
        for node in graph.nodes
        if node.op_type not in supported_op_types and not weight_dependants.isdisjoint(node.input)
    ]
    frozen_names = graph.find_upstream_tensors(
        (name for node in non_differentiable_nodes for name in node.input), _ZERO_GRADIENT_OP_TYPES
    )
    reachable_names = graph.find_upstream_tensors([graph.output], _ZERO_GRADIENT_OP_TYPES)
    trainable_names = {
        name
        for name in (weight_names & reachable_names) - frozen_names
        if graph.constants[name].dtype == np.float32
    }
    blocks = _merge_segments(_split_into_segments(graph, trainable_names))
    return blocks, _describe_frozen_layers(non_differentiable_nodes)


def _find_weights(graph: MutableGraph) -> set[str]:
    """Return the names of the constants that are layer parameters."""

    def get_constant_inputs(node: onnx.NodeProto, input_indices: Iterable[int]) -> set[str]:
        names = (node.input[index] for index in input_indices if index < len(node.input))
        return {name for name in names if name in graph.constants}

    producers = graph.get_producers()
    weight_names = set()
    for node in graph.nodes:
        if not _is_group_norm(graph, node, producers):
            weight_names |= get_constant_inputs(node, _WEIGHT_INPUTS.get(node.op_type, ()))
    weight_names = {name for name in weight_names if graph.constants[name].dtype != np.int64}
    weight_dependants = graph.find_downstream_tensors(weight_names, stop_op_types=())
    for node in graph.nodes:
        follows_layer = not weight_dependants.isdisjoint(node.input)
        # Expand repeats a class token for each sample of the batch.
        if (node.op_type in _ARITHMETIC_OP_TYPES and follows_layer) or node.op_type == "Expand":
            operand_names = get_constant_inputs(node, range(len(node.input)))
            weight_names |= {
                name for name in operand_names if _is_plausible_weight(graph.constants[name])
            }
    return weight_names


def _is_plausible_weight(value: Array) -> bool:
    if value.dtype != np.float32 or value.size <= 1:
        return False
    return bool(np.abs(value).max() < _MIN_MASK_MAGNITUDE)


def _is_group_norm(
    graph: MutableGraph, node: onnx.NodeProto, producers: dict[str, onnx.NodeProto]
) -> bool:
    """Detect PyTorch's GroupNorm: InstanceNorm of the groups, with a scale that must stay 1."""
    if node.op_type != "InstanceNormalization" or node.input[0] not in producers:
        return False
    scale = graph.constants.get(node.input[1], np.zeros(1))
    return producers[node.input[0]].op_type == "Reshape" and bool((scale == 1).all())


def _split_into_segments(graph: MutableGraph, trainable_names: set[str]) -> list[list[str]]:
    """Return the weights in order, split at each layer or join that no skip connection bypasses."""
    last_use_indices = {
        name: index for index, node in enumerate(graph.nodes) for name in node.input
    }
    activation_names = (
        graph.find_downstream_tensors(trainable_names, _ZERO_GRADIENT_OP_TYPES) - trainable_names
    )
    segments: list[list[str]] = [[]]
    unassigned_names = set(trainable_names)
    live_activations: set[str] = set()
    is_after_join = False
    for index, node in enumerate(graph.nodes):
        node_weights = [name for name in dict.fromkeys(node.input) if name in unassigned_names]
        is_bypassed = len(live_activations) > 1
        is_boundary = is_after_join or node.op_type in _LAYER_WEIGHT_INPUTS
        if node_weights and is_boundary and not is_bypassed:
            segments.append([])
        segments[-1] += node_weights
        unassigned_names.difference_update(node_weights)
        is_after_join = is_bypassed or (is_after_join and not node_weights)
        live_activations = {
            name
            for name in (*live_activations, *node.output)
            if name in activation_names and last_use_indices.get(name, 0) > index
        }
    return [segment for segment in segments if segment]


def _merge_segments(segments: list[list[str]]) -> list[list[str]]:
    """Merge consecutive segments evenly into at most `_MAX_BLOCK_COUNT` blocks."""
    if not segments:
        return []
    index_groups = np.array_split(range(len(segments)), min(len(segments), _MAX_BLOCK_COUNT))
    return [[name for index in indices for name in segments[index]] for indices in index_groups]


def _describe_frozen_layers(non_differentiable_nodes: list[onnx.NodeProto]) -> str:
    """Return the text of `Architecture.frozen`. It is stored, so it is part of a model's ID."""
    if not non_differentiable_nodes:
        return ""
    op_type = non_differentiable_nodes[-1].op_type
    if "quantize" in op_type.lower() or "Integer" in op_type or op_type.startswith("QLinear"):
        return f"the quantised layers, because {op_type} has no gradient"
    return f"the layers up to and including {op_type}, because it has no gradient"
