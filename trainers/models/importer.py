"""Imports an ONNX classifier or feature extractor from any exporter, using `import_passes`."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from pydantic import ValidationError

from opl.protocol.errors import InvalidInputError, OplError, format_validation_error
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Head, Model, Recipe, Trunk
from opl.trainers.data.pixel_values import exclude_tails
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.export import restore_exported_model
from opl.trainers.models.hub_layout import TOKENIZER_FILE
from opl.trainers.models.import_passes import input_adapter
from opl.trainers.models.import_passes.blocks import find_blocks, untie_weights
from opl.trainers.models.import_passes.dynamic_batch import make_batch_dynamic
from opl.trainers.models.import_passes.extractor import is_feature_extractor, pool_features
from opl.trainers.models.import_passes.head import extract_head, strip_postprocessing
from opl.trainers.models.import_passes.labels import (
    collect_label_lists,
    find_label_file,
    select_labels,
)
from opl.trainers.models.import_passes.mutable_graph import MutableGraph, TensorType
from opl.trainers.models.import_passes.operators import standardise_operators
from opl.trainers.models.import_passes.reader import (
    read_onnx_file,
    rename_reserved_tensors,
    to_mutable_graph,
)
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.recipes import (
    apply_pixel_range,
    apply_recipe_options,
    create_scaling_weights,
)
from opl.trainers.models.validation import validate_trunk

_MAX_BATCH_VALUE_COUNT = 128 * 224 * 224 * 3  # importing runs the graph at its exported batch size


def import_model(
    path: Path,
    options: RecipeOptions,
    schema: DataSchema | None = None,
    find_image_schema: Callable[[], DataSchema | None] = lambda: None,
) -> Model:
    """Import and validate the ONNX file at `path`.

    `schema` supplies what the file does not specify, such as the kind of data and its columns.
    Without one, `find_image_schema` tells whether an input with no channel axis is an image.
    """
    prefix = f"cannot use the model {path}"
    try:
        model = _convert_onnx_file(path, options, schema, find_image_schema)
        model = replace(model, trunk=apply_recipe_options(model.trunk, options))
        validate_trunk(model.trunk)
    except OplError as error:
        raise InvalidInputError(f"{prefix}: {error}") from error
    except ValidationError as error:
        raise InvalidInputError(f"{prefix}: {format_validation_error(error)}") from error
    except (LookupError, NotImplementedError, TypeError, ValueError) as error:
        # A damaged file can still parse, with any field missing or of another type.
        raise InvalidInputError(f"{prefix}: the file is damaged ({error!r:.200})") from error
    return model


def _convert_onnx_file(
    path: Path,
    options: RecipeOptions,
    schema: DataSchema | None,
    find_image_schema: Callable[[], DataSchema | None],
) -> Model:
    proto = read_onnx_file(path)
    if exported_model := restore_exported_model(proto):
        return exported_model
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    graph = to_mutable_graph(proto)
    output_shapes = {
        info.name: TensorType.from_value_info(info).shape for info in proto.graph.output
    }
    output_shape = output_shapes[graph.output][1:]
    del proto  # holds a second copy of the weights
    rename_reserved_tensors(graph)
    label_lists = collect_label_lists(graph, metadata)
    pixel_format = input_adapter.PixelFormat.from_graph(graph, metadata)
    is_extractor = options.output == "features"
    if options.output is None and schema and not (label_lists or find_label_file(path)):
        is_extractor = is_feature_extractor(graph, output_shape)
    if is_extractor:
        graph.prune_unused()
    else:
        strip_postprocessing(graph)
    standardise_operators(graph)

    batch_size = _get_exported_batch_size(graph)
    tokenizer = b""
    if input_adapter.has_text_input(graph):
        tokenizer = _read_tokenizer(path)
        recipe = input_adapter.adapt_text_input(graph, options, tokenizer)
    else:
        input_schema = schema or input_adapter.select_input_schema(
            graph, options, find_image_schema
        )
        recipe = input_adapter.adapt_numeric_input(
            graph, options, input_schema, pixel_format, is_extractor
        )
    batch_value_count = batch_size * math.prod(recipe.shape)
    if batch_value_count > _MAX_BATCH_VALUE_COUNT:
        raise InvalidInputError(
            f"the graph's fixed batch of {batch_size} has {batch_value_count} values, over the "
            f"limit of {_MAX_BATCH_VALUE_COUNT}; export the model with a smaller batch size"
        )
    graph = make_batch_dynamic(graph, recipe, batch_size)

    probe_batch = input_adapter.create_probe_batch(recipe, 2)
    # A text encoder need not declare the shape of its output.
    if is_extractor or (tokenizer and graph.compute_output(probe_batch).ndim == 3):
        head = Head.create_empty(pool_features(graph, recipe))
    else:
        head = extract_head(graph, probe_batch)
        # With a `schema`, the data supplies the labels to learn.
        labels = select_labels(label_lists, path, len(head.labels), is_required=schema is None)
        head = replace(head, labels=labels)
    trunk = _build_trunk(graph, path.stem, recipe, width=head.weight.shape[1])
    architecture = trunk.architecture.model_copy(update={"pretrained": not head.labels})
    trunk = replace(trunk, architecture=architecture, tokenizer=tokenizer)
    if recipe.kind == "image":
        schema = _select_pixel_schema(recipe, options, schema, find_image_schema)
    return Model(apply_pixel_range(trunk, schema), head)


def _select_pixel_schema(
    recipe: Recipe,
    options: RecipeOptions,
    schema: DataSchema | None,
    find_image_schema: Callable[[], DataSchema | None],
) -> DataSchema | None:
    """Return the schema whose `pixel_range` applies. Only training may choose one from the data."""
    if options.pixel_range:
        pixel_range = exclude_tails(*options.pixel_range)
        return DataSchema(kind="image", shape=recipe.shape, pixel_range=pixel_range)
    if schema is None and (found_schema := find_image_schema()) and found_schema.pixel_range:
        low, high = found_schema.pixel_range
        raise InvalidInputError(
            f"it takes 8-bit images, and these have 16 bits with values from {low:g} to {high:g};"
            " set model.pixel_range to the values of black and white, such as [0, 1023]"
        )
    return schema


def _get_exported_batch_size(graph: MutableGraph) -> int:
    """Return the fixed size of the input's batch axis, or 1 if that axis is dynamic."""
    for tensor_type in graph.inputs.values():
        if tensor_type.shape:
            return tensor_type.shape[0] or 1
    return 1


def _read_tokenizer(model_path: Path) -> bytes:
    """Read the tokenizer beside `model_path` or, as on the hub, one directory up, if any."""
    for directory in model_path.absolute().parents[:2]:
        tokenizer_path = directory / TOKENIZER_FILE
        if tokenizer_path.is_file():
            return tokenizer_path.read_bytes()
    return b""


def _build_trunk(graph: MutableGraph, name: str, recipe: Recipe, width: int) -> Trunk:
    """Divide the constants of `graph` into weights and inline constants, and build its trunk."""
    untie_weights(graph)
    blocks, frozen_reason = find_blocks(graph)
    builder = TrunkBuilder(recipe)
    builder.nodes = graph.nodes
    builder.weights = create_scaling_weights(recipe) | graph.get_large_constants()
    for block_number, weight_names in enumerate(blocks, 1):
        builder.begin_block(f"block{block_number}")
        for weight_name in weight_names:
            builder.add_trainable_weight(weight_name, graph.constants[weight_name])
    for node in graph.nodes:
        if node.op_type == "BatchNormalization" and set(node.input[3:]) <= set(graph.constants):
            builder.statistics.append((node.input[3], node.input[4]))
            for weight_name in node.input[3:]:
                builder.weights[weight_name] = graph.constants[weight_name]
    # Weights must be finite, so an attention mask of -inf stays in the graph.
    builder.weights = {
        weight_name: value
        for weight_name, value in builder.weights.items()
        if not np.isinf(value).any()
    }
    builder.constants = [
        numpy_helper.from_array(value, constant_name)
        for constant_name, value in graph.constants.items()
        if constant_name not in builder.weights
    ]
    return builder.build_trunk(name, width, frozen_reason=frozen_reason)
