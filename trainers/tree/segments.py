"""Splitting a trunk into segments, each an ordinary trunk that takes the previous one's output.

The tensor names and the architecture's strings below are part of each segment's digest.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opl.protocol.limits import MAX_FEATURES
from opl.trainers.core.model import (
    FEATURES_NAME,
    INPUT_NAME,
    Architecture,
    Array,
    Head,
    Recipe,
    Trunk,
)
from opl.trainers.engines.trace import trace_trunk
from opl.trainers.models.builder import create_input_info, create_onnx_model, create_weight_info

_MAX_FORWARDED_WIDTH = 16_384  # values, which are 32 kB per sample on the wire
_MAX_POOLED_WIDTH = 1024  # of the summary from which a router's head is solved
_MAX_POOLING_GRID_SIZE = 3  # cells along each spatial axis
_LAYER_OP_TYPES = ("Conv", "Gemm", "MatMul")
_PIXELWISE_OP_TYPES = ("Cast", "Sub", "Div", "Add", "Mul", "Transpose")
_MAX_IMAGE_CHANNELS = 3


@dataclass(frozen=True)
class CutPoint:
    """A tensor that is the only input of all later layers."""

    tensor: str
    shape: tuple[int, ...]  # for one sample, channels first

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def pooled_width(self) -> int:
        position_count, cell_count = self._pooling_matrix.shape
        return int(self.width // position_count * cell_count)

    def pool_features(self, feature_maps: Array) -> Array:
        """Average each channel over a coarse grid. Return shape (samples, `pooled_width`)."""
        pooled: Array = feature_maps.reshape(-1, len(self._pooling_matrix)) @ self._pooling_matrix
        return pooled.reshape(len(feature_maps), -1)

    def unpool_head(self, head: Head) -> Head:
        """Return a head on the whole tensor with the same logits as `head` on the pooled one."""
        weight = head.weight.reshape(-1, self._pooling_matrix.shape[1]) @ self._pooling_matrix.T
        return Head(head.labels, weight.reshape(len(head.labels), -1), head.bias)

    @cached_property
    def _pooling_matrix(self) -> Array:
        """The averaging weights for one channel, with shape (positions, grid cells)."""
        channel_count, *axis_sizes = self.shape or (1,)
        grid_size = _MAX_POOLING_GRID_SIZE
        while grid_size > 1 and channel_count * grid_size ** len(axis_sizes) > _MAX_POOLED_WIDTH:
            grid_size -= 1
        matrix = np.ones((1, 1))
        for axis_size in axis_sizes:
            cell_count = min(grid_size, axis_size)
            cell_indices = (2 * np.arange(axis_size) + 1) * cell_count // (2 * axis_size)
            membership = np.eye(cell_count)[cell_indices]
            matrix = np.kron(matrix, membership / membership.sum(axis=0))
        return matrix.astype(np.float32)


def find_cut_points(trunk: Trunk) -> list[CutPoint]:
    """Return a cut point after each layer that no skip connection spans, then the features."""
    if trunk.architecture.recipe.kind == "text":  # other tensors' shapes depend on the text length
        return [CutPoint(FEATURES_NAME, (trunk.architecture.width,))]
    # Two batch sizes show which tensors have one row per sample.
    trace_of_two, trace_of_three = trace_trunk(trunk, 2), trace_trunk(trunk, 3)

    def is_forwardable(name: str) -> bool:
        tensor = trace_of_two[name]
        return bool(
            tensor.shape[:1] == (2,)
            and trace_of_three[name].shape == (3, *tensor.shape[1:])
            and tensor.dtype == np.float32
            and tensor.size <= 2 * MAX_FEATURES
        )

    graph = trace_of_two.graph
    activations = graph.find_downstream_tensors([INPUT_NAME])
    kernel_weights = {name for name, value in trunk.weights.items() if value.ndim > 1}
    kernels = graph.find_downstream_tensors(kernel_weights) - activations
    last_use = {name: index for index, node in enumerate(graph.nodes) for name in node.input}
    live_tensors = {INPUT_NAME}
    layer_count = 0
    tensor_by_layer: dict[int, str] = {}
    for index, node in enumerate(graph.nodes):
        if node.op_type in _LAYER_OP_TYPES and not kernels.isdisjoint(node.input):
            layer_count += 1
        live_tensors = {
            name
            for name in (*live_tensors, *node.output)
            if name in activations and last_use.get(name, -1) > index
        }
        if layer_count and len(live_tensors) == 1:
            (name,) = live_tensors
            if is_forwardable(name):
                tensor_by_layer[layer_count] = name
    tensor_by_layer[layer_count] = FEATURES_NAME
    return [CutPoint(name, trace_of_two[name].shape[1:]) for name in tensor_by_layer.values()]


def select_level_cuts(cuts: list[CutPoint]) -> list[CutPoint]:
    """Return where each depth's routers end: before each reduction in width, then at the end."""
    min_width = _MAX_FORWARDED_WIDTH
    last_cut_by_width = {}
    for cut in cuts:
        if cut.width <= min_width:
            min_width = cut.width
            last_cut_by_width[cut.width] = cut
    return list(dict.fromkeys([*last_cut_by_width.values(), cuts[-1]]))


def extract_segment(trunk: Trunk, start: CutPoint | None, end: CutPoint) -> Trunk:
    """Return the layers from `start`, or the trunk's input, to `end`, with both cuts flattened."""
    source_graph = onnx.load_model_from_string(trunk.graph).graph
    recipe = Recipe(kind="rows", shape=(start.width,)) if start else trunk.architecture.recipe
    provided_tensors = {start.tensor} if start else set()
    required_tensors = {end.tensor}
    nodes = []
    for node in reversed(source_graph.node):
        if not (required_tensors - provided_tensors).isdisjoint(node.output):
            required_tensors.update(node.input)
            nodes.append(node)
    nodes.reverse()

    constants = [tensor for tensor in source_graph.initializer if tensor.name in required_tensors]
    if start:
        constants.append(numpy_helper.from_array(np.array([-1, *start.shape]), "tree.shape"))
        nodes.insert(0, helper.make_node("Reshape", [INPUT_NAME, "tree.shape"], [start.tensor]))
    nodes.append(helper.make_node("Flatten", [end.tensor], ["tree.end"], axis=1))
    new_names = {FEATURES_NAME: "tree.features", "tree.end": FEATURES_NAME}
    for node in nodes:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]

    weights = {name: value for name, value in trunk.weights.items() if name in required_tensors}
    weight_infos = [create_weight_info(name, value) for name, value in weights.items()]
    graph = helper.make_graph(
        nodes,
        source_graph.name,
        [create_input_info(recipe), *weight_infos],
        [helper.make_tensor_value_info(FEATURES_NAME, TensorProto.FLOAT, ["batch", end.width])],
        constants,
    )
    architecture = Architecture(
        name=f"part of {trunk.architecture.name}",
        recipe=recipe,
        width=end.width,
        blocks=(),
        pretrained=trunk.architecture.pretrained,
        frozen="it is a node of a tree",
    )
    content = create_onnx_model(graph).SerializeToString()
    return Trunk(architecture, content, weights, b"" if start else trunk.tokenizer)


def add_input_upscaling(trunk: Trunk, image_size: tuple[int, ...]) -> Trunk:
    """Return a trunk that upscales images of `image_size` itself, so that they are sent small.

    Return `trunk` if it cannot, or if `image_size` is not smaller than its input.
    """
    recipe = trunk.architecture.recipe
    target_size = np.array(recipe.shape[:2])
    if recipe.kind != "image" or (image_size >= target_size).any():
        return trunk
    index = _find_resize_index(trunk)
    if index is None:
        return trunk

    # The input keeps the trunk's aspect ratio, so that images are cropped in the same way.
    input_size = np.rint(target_size * (image_size / target_size).min()).clip(1).astype(int)
    # Resize rounds down, so a fractional scale gets an extra half pixel.
    padded_size = target_size + np.where(target_size % input_size, 0.5, 0.0)
    scales = np.array([1, 1, *(padded_size / input_size)], np.float32)

    model = onnx.load_model_from_string(trunk.graph)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(scales, "tree.scales"))
    resize_inputs = graph.node[index].input[0], "", "tree.scales"
    resize_node = helper.make_node("Resize", resize_inputs, ["tree.enlarged"], mode="linear")
    graph.node[index].input[0] = "tree.enlarged"
    graph.node.insert(index, resize_node)
    recipe = recipe.model_copy(update={"shape": (*input_size.tolist(), recipe.shape[2])})
    graph.input[0].CopyFrom(create_input_info(recipe))
    architecture = trunk.architecture.model_copy(update={"recipe": recipe})
    return replace(trunk, architecture=architecture, graph=model.SerializeToString())


def _find_resize_index(trunk: Trunk) -> int | None:
    """Return the index of the first convolution, if the nodes before it accept any image size."""
    trace = trace_trunk(trunk, 1)
    nodes = trace.graph.nodes
    index = next(
        (index for index, node in enumerate(nodes) if node.op_type not in _PIXELWISE_OP_TYPES), None
    )
    if not index:
        return None
    activations = {INPUT_NAME, *(name for node in nodes[:index] for name in node.output)}
    constants = {name for node in nodes[:index] for name in node.input} - activations
    later_uses = [name for node in nodes[index:] for name in node.input if name in activations]
    is_resizable = (
        nodes[index].op_type == "Conv"
        and later_uses == nodes[index].input[:1]
        and trace[later_uses[0]].shape[2:] == trunk.architecture.recipe.shape[:2]
        and all(trace[name].size <= _MAX_IMAGE_CHANNELS for name in constants)
    )
    return index if is_resizable else None
