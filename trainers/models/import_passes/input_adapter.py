"""Infers an imported model's recipe, and adapts its inputs to what the data readers produce."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, numpy_helper

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataKind, DataSchema
from opl.trainers.core.model import INPUT_NAME, Array, Recipe
from opl.trainers.models.builder import TrunkBuilder, create_input_info
from opl.trainers.models.import_passes.audio_input import infer_audio_recipe, select_front_end
from opl.trainers.models.import_passes.mutable_graph import MutableGraph, PartialShape, TensorType
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.recipes import MAX_PIXEL_VALUE, format_shape

DEFAULT_TOKEN_COUNT = 128  # about a paragraph; inference time grows with the length
_MAX_DEFAULT_IMAGE_SIDE = 224  # for a model that accepts images of any size
_IMAGE_CHANNEL_COUNTS = (1, 3)
_DATA_KIND_BY_RANK: dict[int, DataKind] = {1: "rows", 2: "series", 3: "image"}
# A graph's own preprocessing ends at the first of these operators.
_FIRST_LAYER_OP_TYPES = frozenset(
    {"Conv", "Gemm", "MatMul", "QuantizeLinear", "DynamicQuantizeLinear"}
)
_MIN_PIXEL_DIVISOR = 32  # preprocessing that divides by more expects pixel values up to 255
_MIN_IMAGE_SIDE = 8  # a shorter vector is a row of a table, even if its length is a square
_VALUE_RANGES = {
    "nominalrange_0_255": (0.0, MAX_PIXEL_VALUE),
    "nominalrange_16_235": (16.0, 235.0),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (-1.0, 1.0),
}


@dataclass(frozen=True)
class PixelFormat:
    """What an ONNX file declares about its input, if that is an image."""

    is_bgr: bool
    value_range: tuple[float, float] | None

    @classmethod
    def from_graph(cls, graph: MutableGraph, metadata: Mapping[str, str]) -> "PixelFormat":
        """Read ONNX's image metadata, which ignores case. An ImageScaler takes raw pixels."""
        metadata = {key.lower(): value.lower() for key, value in metadata.items()}
        value_range = _VALUE_RANGES.get(metadata.get("image.nominalpixelrange", ""))
        if any(node.op_type == "ImageScaler" for node in graph.nodes):
            value_range = value_range or (0.0, MAX_PIXEL_VALUE)
        return cls(metadata.get("image.bitmappixelformat") == "bgr8", value_range)


def create_probe_batch(recipe: Recipe, sample_count: int) -> Array:
    """Return reproducible random samples. For text, the length also depends on `sample_count`."""
    rng = np.random.default_rng(sample_count)
    if recipe.kind == "text":
        return rng.integers(1, 8, (sample_count, 2 * sample_count + 1), np.int32)
    if recipe.kind == "image":
        # The brightness varies, because global pooling gives all uniform noise similar features.
        brightness = MAX_PIXEL_VALUE * rng.random((sample_count, 1, 1, recipe.shape[-1]))
        return (brightness * rng.random((sample_count, *recipe.shape))).astype(np.uint8)
    return rng.standard_normal((sample_count, *recipe.shape), np.float32)


def has_text_input(graph: MutableGraph) -> bool:
    """Return whether every input is an integer matrix, as for a transformer."""
    return all(
        tensor_type.element_type in (TensorProto.INT32, TensorProto.INT64)
        and len(tensor_type.shape) == 2
        for tensor_type in graph.inputs.values()
    )


def adapt_text_input(graph: MutableGraph, options: RecipeOptions, tokenizer: bytes) -> Recipe:
    """Derive all of a transformer's inputs from zero-padded token ids, and return its recipe."""
    validate_padding_token(tokenizer)
    original_nodes = graph.pop_nodes()
    replacements = {}
    for name, tensor_type in graph.inputs.items():
        if any(tensor_type.shape):
            raise InvalidInputError(
                f"text input {name!r:.80} has the fixed shape {format_shape(tensor_type.shape)}; "
                "export the model with dynamic batch and token axes"
            )
        source = INPUT_NAME
        if "mask" in name:
            source = _add_attention_mask(graph)
        elif "type" in name or "segment" in name:
            source = graph.add_node("Mul", INPUT_NAME, graph.add_constant(0, np.int32))
        replacements[name] = graph.add_node("Cast", source, to=tensor_type.element_type)
    token_count = options.size[0] if options.size else DEFAULT_TOKEN_COUNT
    recipe = Recipe(kind="text", shape=(token_count,))
    graph.nodes += original_nodes
    graph.inputs = {INPUT_NAME: TensorType.from_value_info(create_input_info(recipe))}
    graph.replace_tensors(replacements)
    _quantise_per_token(graph)
    return recipe


def validate_padding_token(tokenizer: bytes) -> None:
    try:
        added_tokens = json.loads(tokenizer)["added_tokens"]
        special_tokens = {token["id"]: token["content"] for token in added_tokens}
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidInputError(
            "a text model needs a valid tokenizer.json in its directory or the parent directory"
        ) from error
    first_token = special_tokens.get(0, "")
    if "pad" not in first_token.lower():
        raise InvalidInputError(
            f"token id 0 in tokenizer.json must be the padding token, got {first_token!r:.80}"
        )


def add_token_pooling(graph: MutableGraph) -> None:
    """Average the output over each text's tokens, excluding the padding."""
    mask = graph.add_node("Cast", _add_attention_mask(graph), to=TensorProto.FLOAT)
    mask = graph.add_node("Unsqueeze", mask, graph.add_constant([2], np.int64))
    token_axis = graph.add_constant([1], np.int64)
    masked_output = graph.add_node("Mul", graph.output, mask)
    total = graph.add_node("ReduceSum", masked_output, token_axis, keepdims=0)
    token_count = graph.add_node("ReduceSum", mask, token_axis, keepdims=0)
    divisor = graph.add_node("Max", token_count, graph.add_constant(1))
    graph.output = graph.add_node("Div", total, divisor)


def _add_attention_mask(graph: MutableGraph) -> str:
    return graph.add_node("Greater", INPUT_NAME, graph.add_constant(0, np.int32))


def _quantise_per_token(graph: MutableGraph) -> None:
    """Replace each DynamicQuantizeLinear with quantisation that has one scale per token.

    That operator uses one range for the whole batch, so a text's features would depend on its
    padding and on the other texts.
    """
    if any(node.op_type == "ConvInteger" for node in graph.nodes):
        return  # a convolution mixes tokens, which must then share a scale
    add_node, add_constant = graph.add_node, graph.add_constant
    replacements: dict[str, str] = {}
    scales: dict[str, str] = {}  # by integer tensor, the tensor of its per-token scales
    for node in graph.pop_nodes():
        if node.op_type == "DynamicQuantizeLinear":
            magnitude = add_node("ReduceMax", add_node("Abs", node.input[0]), axes=[-1])
            scale = add_node("Div", magnitude, add_constant(127))
            scale = add_node("Add", scale, add_constant(1e-12))
            # ONNX Runtime misreads a per-row scale, so it is applied separately after each Cast.
            unit_scale = add_constant(1)
            zero_point = add_constant(128, np.uint8)
            scaled = add_node("Div", node.input[0], scale)
            quantised = add_node("QuantizeLinear", scaled, unit_scale, zero_point)
            replacements.update(zip(node.output, (quantised, unit_scale, zero_point), strict=True))
            scales[node.output[0]] = scale
        elif node.op_type == "Cast" and node.input[0] in scales:
            product = add_node("Cast", node.input[0], to=TensorProto.FLOAT)
            replacements[node.output[0]] = add_node("Mul", product, scales[node.input[0]])
        else:
            graph.nodes.append(node)
            if node.op_type == "MatMulInteger" and node.input[0] in scales:
                scales[node.output[0]] = scales[node.input[0]]
    graph.replace_tensors(replacements)


def adapt_numeric_input(
    graph: MutableGraph,
    options: RecipeOptions,
    schema: DataSchema | None,
    pixel_format: PixelFormat,
    is_extractor: bool,
) -> Recipe:
    """Prepend the scaling, layout and type conversion that `graph` needs, and return its recipe."""
    if len(graph.inputs) != 1:
        raise InvalidInputError(f"the graph has {len(graph.inputs)} inputs, expected 1")
    ((input_name, input_type),) = graph.inputs.items()
    input_shape = input_type.shape[1:]  # of one sample
    kind = schema.kind if schema else _DATA_KIND_BY_RANK.get(len(input_shape))
    front_end = select_front_end(input_shape, options, is_extractor)
    if kind == "image":
        if input_shape == (None, None, None):  # as transformers exports its vision models
            input_shape = (None, None, 3) if options.layout == "channels_last" else (3, None, None)
        recipe = _infer_image_recipe(input_shape, options, schema, graph)
        if recipe:
            recipe = recipe.model_copy(update=_get_pixel_scaling(graph, input_name, pixel_format))
    elif schema and kind == "audio" and front_end != "relative":
        recipe = infer_audio_recipe(input_shape, front_end, options, schema)
    else:
        recipe = _infer_non_image_recipe(kind, input_shape, options, schema)
    if recipe is None:
        has_no_size = kind == "image" and len(input_shape) < 3
        raise InvalidInputError(
            f"the graph's input of shape {format_shape(input_shape)} does not fit "
            + _describe_data(schema)
            + ("; if it is an image, set model.size to its [height, width]" if has_no_size else "")
        )
    builder = TrunkBuilder(recipe)
    tensor = builder.add_input_scaling()
    if pixel_format.is_bgr and kind == "image" and recipe.shape[2] == 3:
        channel_axis = 1 if recipe.layout == "channels_first" else 3
        tensor = builder.add_node(
            "Gather", tensor, builder.add_constant([2, 1, 0]), axis=channel_axis
        )
    if len(input_shape) != len(recipe.shape):  # a flattened sample, or a channel axis of size 1
        target_shape = [-1, *_resolve_input_shape(input_shape, recipe)]
        tensor = builder.add_node("Reshape", tensor, builder.add_constant(target_shape))
    if input_type.element_type != TensorProto.FLOAT:
        tensor = builder.add_node("Cast", tensor, to=input_type.element_type)
    graph.nodes = builder.nodes + graph.nodes
    graph.constants |= builder.weights
    for constant in builder.constants:
        graph.constants[constant.name] = numpy_helper.to_array(constant)
    graph.inputs = {INPUT_NAME: TensorType.from_value_info(create_input_info(recipe))}
    graph.replace_tensors({input_name: tensor})
    return recipe


def select_input_schema(
    graph: MutableGraph, options: RecipeOptions, find_image_schema: Callable[[], DataSchema | None]
) -> DataSchema | None:
    """Return the schema of the images to classify, if the input's rank does not imply an image."""
    input_shape = next(iter(graph.inputs.values())).shape[1:] if graph.inputs else ()
    schema = find_image_schema() if len(input_shape) in (1, 2) else None
    if schema and len(input_shape) == 1 and not (options.layout or _find_unflattened_shape(graph)):
        recipe = _infer_flattened_image_recipe(input_shape[0] or 0, options, schema)
        if recipe and recipe.shape[2] > 1:
            raise InvalidInputError(
                f"the graph takes a colour image as {input_shape[0]} values in an unknown order; "
                "set model.layout to channels_first (PyTorch) or channels_last (Keras)"
            )
    return schema


def _describe_data(schema: DataSchema | None) -> str:
    if schema is None:
        return "any kind of data that opl reads"
    if schema.shape:
        return f"{schema.kind} data of shape {format_shape(schema.shape)}"
    return f"{schema.kind} data"


def _resolve_input_shape(input_shape: PartialShape, recipe: Recipe) -> PartialShape:
    """Return `input_shape` with its dynamic dimensions taken from `recipe`."""
    if all(input_shape):
        return input_shape
    recipe_shape = recipe.shape
    if recipe.layout == "channels_first":
        recipe_shape = (recipe_shape[-1], *recipe_shape[:-1])
    non_unit_dimensions = (dimension for dimension in recipe_shape if dimension > 1)
    return tuple(1 if dimension == 1 else next(non_unit_dimensions, 1) for dimension in input_shape)


def _infer_image_recipe(
    input_shape: PartialShape,
    options: RecipeOptions,
    schema: DataSchema | None,
    graph: MutableGraph,
) -> Recipe | None:
    """Return the recipe for an image input, or None if `input_shape` cannot be an image."""
    layout = options.layout
    if len(input_shape) == 1 and schema:  # flattened, as for a perceptron
        input_shape = _find_unflattened_shape(graph) or input_shape
        if len(input_shape) == 1:
            return _infer_flattened_image_recipe(input_shape[0] or 0, options, schema)
    if len(input_shape) == 2 and schema:  # without a channel axis
        is_square = input_shape[0] == input_shape[1]
        if is_square or input_shape in (schema.shape[:2], options.image_size):
            input_shape = (*input_shape, 1)
            layout = "channels_last"
    if len(input_shape) != 3:
        return None
    if layout is None:
        layout = "channels_first" if input_shape[0] in _IMAGE_CHANNEL_COUNTS else "channels_last"
    if layout == "channels_first":
        channels, height, width = input_shape
    else:
        height, width, channels = input_shape
    if channels not in _IMAGE_CHANNEL_COUNTS:
        return None
    data_size = schema.shape[:2] if schema else (_MAX_DEFAULT_IMAGE_SIDE,) * 2
    default_height, default_width = options.image_size or (
        min(side, _MAX_DEFAULT_IMAGE_SIDE) for side in data_size
    )
    shape = (height or default_height, width or default_width, channels)
    return Recipe(kind="image", shape=shape, layout=layout)


def _find_unflattened_shape(graph: MutableGraph) -> PartialShape:
    """Return the shape of one sample after a Reshape of the input to an image, if there is one."""
    pixel_tensors = graph.find_downstream_tensors(graph.inputs, _FIRST_LAYER_OP_TYPES)
    for node in graph.nodes:
        if node.op_type == "Reshape" and node.input[0] in pixel_tensors:
            shape = graph.constants.get(node.input[1], np.zeros(0)).ravel()[1:]
            if len(shape) == 3 and shape.min() > 0:
                return tuple(shape.tolist())
    return ()


def _infer_flattened_image_recipe(
    value_count: int, options: RecipeOptions, schema: DataSchema
) -> Recipe | None:
    """Return the recipe of an image of `value_count` values: of the data's size, or else square."""
    height, width = options.image_size or schema.shape[:2]
    shapes = [(height, width, schema.shape[2]), (height, width, 1), (height, width, 3)]
    if not options.image_size:
        for channel_count in _IMAGE_CHANNEL_COUNTS:
            side = math.isqrt(value_count // channel_count)
            shapes.append((side, side, channel_count))
    for shape in shapes:
        if math.prod(shape) == value_count and min(shape[:2]) >= min(
            _MIN_IMAGE_SIDE, height, width
        ):
            return Recipe(kind="image", shape=shape, layout=options.layout or "channels_first")
    return None


def _infer_non_image_recipe(
    kind: DataKind | None,
    input_shape: PartialShape,
    options: RecipeOptions,
    schema: DataSchema | None,
) -> Recipe | None:
    """Return the recipe for rows, series or audio, or None if `input_shape` does not fit them."""
    data_shape = schema.shape if schema else ()
    layout = options.layout or "channels_last"
    if kind == "audio" and len(input_shape) == 3:  # a spectrogram as a single-channel image
        if input_shape[0] == 1:
            input_shape = input_shape[1:]
        elif input_shape[2] == 1:
            input_shape = input_shape[:2]
    shape: PartialShape
    if kind == "rows" and len(input_shape) == 1:
        shape = input_shape if all(input_shape) else data_shape
    elif kind == "series" and data_shape and input_shape == (math.prod(data_shape),):
        shape = data_shape
    elif kind in ("series", "audio") and len(input_shape) == 2:
        if not options.layout and _is_channels_first(input_shape, data_shape):
            layout = "channels_first"
        step_count, column_count = input_shape if layout == "channels_last" else input_shape[::-1]
        default_step_count = next(iter(options.size or data_shape), None)
        shape = (step_count or default_step_count, column_count)
    else:
        return None
    if not shape or not all(shape):
        return None
    if data_shape and kind != "audio" and shape[-1] != data_shape[-1]:
        return None
    schema_fields = schema.model_dump(include={"columns", "sample_rate"}) if schema else {}
    if kind == "audio" and options.sample_rate:
        schema_fields["sample_rate"] = options.sample_rate
    return Recipe.model_validate({"kind": kind, "shape": shape, "layout": layout, **schema_fields})


def _is_channels_first(input_shape: PartialShape, data_shape: tuple[int, ...]) -> bool:
    """Locate the channel axis by the data's column count, or else as the shorter axis."""
    if data_shape and data_shape[-1] in input_shape:
        return input_shape[1] != data_shape[-1]
    return (input_shape[0] or math.inf) < (input_shape[1] or math.inf)


def _get_pixel_scaling(
    graph: MutableGraph, input_name: str, pixel_format: PixelFormat
) -> dict[str, tuple[float]]:
    """Return the recipe's `mean` and `std` that give the range of values that `graph` expects."""
    is_raw = _expects_raw_pixels(graph, input_name)
    low, high = pixel_format.value_range or (0.0, MAX_PIXEL_VALUE if is_raw else 1.0)
    std = MAX_PIXEL_VALUE / (high - low)
    return {"mean": (0.0 - low * std,), "std": (std,)}


def _expects_raw_pixels(graph: MutableGraph, input_name: str) -> bool:
    """Return whether `graph` takes bytes, or scales pixel values from 0 to 255 down itself."""
    if graph.inputs[input_name].element_type == TensorProto.UINT8:
        return True
    pixel_tensors = graph.find_downstream_tensors([input_name], _FIRST_LAYER_OP_TYPES)
    for node in graph.nodes:
        if node.op_type not in ("Mul", "Div") or pixel_tensors.isdisjoint(node.input):
            continue
        for name in graph.constants.keys() & node.input:
            magnitude = float(np.abs(graph.constants[name]).max())
            if node.op_type == "Mul" and magnitude < 1 / _MIN_PIXEL_DIVISOR:
                return True
            if node.op_type == "Div" and magnitude > _MIN_PIXEL_DIVISOR:
                return True
    return False
