"""Turns a pretrained image trunk into one whose features are a grid of local descriptors.

A defect covers a small part of an image, and pooled features average it away.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto

from opl.protocol.limits import MAX_FEATURES
from opl.trainers.core.model import MAX_CELL_WIDTH, Trunk, is_valid_cell_width
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.feature_maps import FeatureMap, find_feature_maps

# A transformer has no map finer than its patches, so it needs a larger input than its default.
GRID_IMAGE_SIDES = {"hf:facebook/dinov2-small": 336}

# In pixels. Finer maps describe noise, and coarser ones the classes of the trunk's training data.
_MIN_STRIDE = 7
_MAX_STRIDE = 17
_MAX_MAP_COUNT = 4
_MAX_GRID_SIDE = 16


def build_patch_grid_trunk(trunk: Trunk) -> Trunk | None:
    """Return the grid variant of `trunk`, or None if it has no suitable feature maps."""
    architecture = trunk.architecture
    feature_maps = _select_feature_maps(trunk)
    if not feature_maps:
        return None
    coarsest = min(feature_maps, key=lambda feature_map: feature_map.row_count)
    factor = math.ceil(max(coarsest.row_count, coarsest.column_count) / _MAX_GRID_SIDE)
    grid_shape = (math.ceil(coarsest.row_count / factor), math.ceil(coarsest.column_count / factor))
    cell_count = math.prod(grid_shape)
    channel_count = sum(feature_map.channel_count for feature_map in feature_maps)
    cell_width = min(channel_count, MAX_CELL_WIDTH, MAX_FEATURES // cell_count)
    if not is_valid_cell_width(cell_width, cell_count * cell_width):
        return None

    builder = _create_truncated_builder(trunk, feature_maps[-1].tensor_name)
    grids = [_add_normalised_grid(builder, item, coarsest, factor) for item in feature_maps]
    cells = builder.add_node("Concat", *grids, axis=1)
    cells = builder.add_node("Transpose", cells, perm=[0, 2, 3, 1])
    if cell_width < channel_count:
        cells = _add_random_projection(builder, cells, channel_count, cell_width)
    builder.add_flatten(cells)
    grid_trunk = builder.build_trunk(architecture.name, cell_count * cell_width)
    grid_architecture = grid_trunk.architecture.model_copy(
        update={"pretrained": architecture.pretrained, "cell_width": cell_width}
    )
    return Trunk(grid_architecture, grid_trunk.graph, grid_trunk.weights)


def _select_feature_maps(trunk: Trunk) -> list[FeatureMap]:
    """Return the maps of middle resolution, in graph order, spread evenly over the depth."""
    height = trunk.architecture.recipe.shape[0]
    feature_maps = [
        feature_map
        for name, feature_map in find_feature_maps(trunk).items()
        if _MIN_STRIDE <= height / feature_map.row_count <= _MAX_STRIDE
        and name not in ("stem", "top")
    ]
    step = math.ceil(len(feature_maps) / _MAX_MAP_COUNT)
    return feature_maps[:: -max(1, step)][::-1]


def _create_truncated_builder(trunk: Trunk, last_tensor_name: str) -> TrunkBuilder:
    """Return a builder with the nodes of `trunk` up to `last_tensor_name`, and their weights."""
    graph = onnx.load_from_string(trunk.graph).graph
    builder = TrunkBuilder(trunk.architecture.recipe)
    builder.constants = list(graph.initializer)
    for node in graph.node:
        builder.nodes.append(node)
        builder.weights |= {
            name: trunk.weights[name] for name in node.input if name in trunk.weights
        }
        if last_tensor_name in node.output:
            break
    return builder


def _add_normalised_grid(
    builder: TrunkBuilder, feature_map: FeatureMap, coarsest: FeatureMap, factor: int
) -> str:
    """Pool `feature_map` to `factor` cells of `coarsest`, and give each cell a mean square of 1."""
    tensor = feature_map.tensor_name
    shape = (feature_map.row_count, feature_map.column_count)
    if feature_map.has_tokens:
        bounds = (-math.prod(shape), np.iinfo(np.int32).max, 1)  # start, end and axis
        tensor = builder.add_node("Slice", tensor, *(builder.add_constant([x]) for x in bounds))
        grid_shape = builder.add_constant([0, *shape, feature_map.channel_count])
        tensor = builder.add_node("Reshape", tensor, grid_shape)
        tensor = builder.add_node("Transpose", tensor, perm=[0, 3, 1, 2])
    window = [factor * math.ceil(feature_map.row_count / coarsest.row_count)] * 2
    if window[0] > 1:
        padding = [0, 0, *(-side % window[0] for side in shape)]
        tensor = builder.add_node(
            "AveragePool", tensor, kernel_shape=window, pads=padding, strides=window
        )
    mean_square = builder.add_node("ReduceMean", builder.add_node("Mul", tensor, tensor), axes=[1])
    mean_square = builder.add_node("Add", mean_square, builder.add_constant(1e-6, np.float32))
    return builder.add_node("Div", tensor, builder.add_node("Sqrt", mean_square))


def _add_random_projection(
    builder: TrunkBuilder, cells: str, input_width: int, output_width: int
) -> str:
    """Add a projection by random signs, which are equal on every node."""
    bits = np.random.PCG64(0).random_raw(input_width * output_width) >> np.uint64(63)
    signs = 2 * bits.astype(np.int8).reshape(input_width, output_width) - 1
    matrix = builder.add_node("Cast", builder.add_constant(signs, np.int8), to=TensorProto.FLOAT)
    gain = builder.add_constant(input_width**-0.5, np.float32)
    return builder.add_node("Mul", builder.add_node("MatMul", cells, matrix), gain)
