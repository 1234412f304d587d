"""Derives from an image trunk a graph whose features are two of its intermediate feature maps."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx
from onnx import TensorProto, helper

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import FEATURES_NAME, Trunk
from opl.trainers.models.builder import create_input_info
from opl.trainers.models.feature_maps import FeatureMap, find_feature_maps

_INPUT_SIZE = (288, 384)  # for a trunk that takes any size; resolves an object of 30 pixels
_MAX_FINE_CELL_COUNT = 1024


@dataclass(frozen=True)
class CellModel:
    trunk: Trunk  # whose features are `feature_maps`, flattened and concatenated
    feature_maps: tuple[FeatureMap, ...]


def create_cell_model(trunk: Trunk) -> CellModel | None:
    """Return None if `trunk` has no feature map."""
    with suppress(InvalidInputError):  # a graph with constant shapes takes only its own size
        if model := _build_cell_model(_resize_input(trunk)):
            return model
    return _build_cell_model(trunk)


def _resize_input(trunk: Trunk) -> Trunk:
    recipe = trunk.architecture.recipe
    recipe = recipe.model_copy(update={"shape": (*_INPUT_SIZE, recipe.shape[2])})
    proto = onnx.load_from_string(trunk.graph)
    proto.graph.input[0].CopyFrom(create_input_info(recipe))
    architecture = trunk.architecture.model_copy(update={"recipe": recipe})
    return replace(trunk, architecture=architecture, graph=proto.SerializeToString())


def _select_feature_maps(trunk: Trunk) -> tuple[FeatureMap, ...]:
    """Return a middle map, which locates an object, and a later one, which ignores the light."""
    feature_maps = [
        feature_map
        for feature_map in find_feature_maps(trunk).values()
        if feature_map.cell_count <= _MAX_FINE_CELL_COUNT
    ]
    if len(feature_maps) < 2:
        return tuple(feature_maps)
    fine_count = sum(entry.cell_count == feature_maps[0].cell_count for entry in feature_maps)
    if fine_count == len(feature_maps):  # a transformer has one resolution
        return feature_maps[fine_count * 3 // 4 - 1], feature_maps[-1]
    return feature_maps[fine_count - 1], feature_maps[fine_count]


def _build_cell_model(trunk: Trunk) -> CellModel | None:
    feature_maps = _select_feature_maps(trunk)
    if not feature_maps:
        return None
    proto = onnx.load_from_string(trunk.graph)
    graph = proto.graph
    names = [feature_map.tensor_name for feature_map in feature_maps]
    node_count = 1 + max(index for index, node in enumerate(graph.node) if node.output[0] in names)
    del graph.node[node_count:]
    flat_names = [f"opl.cells.{index}" for index in range(len(names))]
    for name, flat_name in zip(names, flat_names, strict=True):
        graph.node.append(helper.make_node("Flatten", [name], [flat_name], axis=1))
    graph.node.append(helper.make_node("Concat", flat_names, [FEATURES_NAME], axis=1))
    width = sum(math.prod(feature_map.shape) for feature_map in feature_maps)
    graph.output[0].CopyFrom(
        helper.make_tensor_value_info(FEATURES_NAME, TensorProto.FLOAT, ["batch", width])
    )
    architecture = trunk.architecture.model_copy(update={"width": width})
    cell_trunk = replace(trunk, architecture=architecture, graph=proto.SerializeToString())
    return CellModel(cell_trunk, feature_maps)
