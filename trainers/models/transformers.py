"""The transformer encoders that opl builds from published weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import MAX_FULL_SCATTER_WIDTH, Array
from opl.trainers.data.sound import (
    LEVEL_COLUMN,
    WEIGHT_COLUMN,
    WHISPER_BAND_COUNT,
    WIDEBAND_COLUMN_COUNT,
)
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.hub_layout import HubModelConfig

# Returns the float32 weight with the given name in the published file.
WeightReader = Callable[[str], Array]

_BICUBIC_SHARPNESS = -0.75  # the coefficient of PyTorch's cubic convolution kernel


@dataclass(frozen=True)
class _LayerNames:
    """The published names of a layer's parts, relative to the layer."""

    attention_norm: str
    query: str
    key: str
    value: str
    attention_output: str
    mlp_norm: str
    mlp_input: str
    mlp_output: str
    has_key_bias: bool = True
    branch_scales: tuple[str, ...] = ()  # LayerScale of the attention and of the MLP


_DINOV2_LAYER = _LayerNames(
    attention_norm="norm1",
    query="attention.attention.query",
    key="attention.attention.key",
    value="attention.attention.value",
    attention_output="attention.output.dense",
    mlp_norm="norm2",
    mlp_input="mlp.fc1",
    mlp_output="mlp.fc2",
    branch_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)
_WHISPER_LAYER = _LayerNames(
    attention_norm="self_attn_layer_norm",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    attention_output="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp_input="fc1",
    mlp_output="fc2",
    has_key_bias=False,
)


@dataclass(frozen=True)
class _EncoderBuilder:
    """Adds pre-norm transformer layers on tensors of shape (batch, tokens, width)."""

    builder: TrunkBuilder
    read_weight: WeightReader
    head_count: int
    epsilon: float

    def add_weight(self, name: str) -> str:
        return self.builder.add_trainable_weight(name, self.read_weight(name))

    def add_linear(self, tensor: str, name: str, has_bias: bool = True) -> str:
        kernel = np.ascontiguousarray(self.read_weight(f"{name}.weight").T)
        kernel_name = self.builder.add_trainable_weight(f"{name}.weight", kernel)
        tensor = self.builder.add_node("MatMul", tensor, kernel_name)
        if has_bias:
            tensor = self.builder.add_node("Add", tensor, self.add_weight(f"{name}.bias"))
        return tensor

    def add_layer_norm(self, tensor: str, name: str) -> str:
        weight_names = self.add_weight(f"{name}.weight"), self.add_weight(f"{name}.bias")
        return self.builder.add_node(
            "LayerNormalization", tensor, *weight_names, axis=-1, epsilon=self.epsilon
        )

    def add_gelu(self, tensor: str) -> str:
        """Add GELU in the form that ONNX Runtime fuses into one operator."""
        add_node, add_constant = self.builder.add_node, self.builder.add_constant
        gate = add_node("Erf", add_node("Div", tensor, add_constant(2**0.5, np.float32)))
        gate = add_node("Add", gate, add_constant(1, np.float32))
        return add_node("Mul", add_node("Mul", tensor, gate), add_constant(0.5, np.float32))

    def add_layer(self, tensor: str, prefix: str, names: _LayerNames, key_bias: str = "") -> str:
        """Add one layer. The tensor `key_bias` is added to the attention's logits."""
        add_node = self.builder.add_node
        branch = self.add_layer_norm(tensor, f"{prefix}.{names.attention_norm}")
        branch = self._add_attention(branch, prefix, names, key_bias)
        if names.branch_scales:
            branch = add_node("Mul", branch, self.add_weight(f"{prefix}.{names.branch_scales[0]}"))
        tensor = add_node("Add", tensor, branch)
        branch = self.add_layer_norm(tensor, f"{prefix}.{names.mlp_norm}")
        branch = self.add_gelu(self.add_linear(branch, f"{prefix}.{names.mlp_input}"))
        branch = self.add_linear(branch, f"{prefix}.{names.mlp_output}")
        if names.branch_scales:
            branch = add_node("Mul", branch, self.add_weight(f"{prefix}.{names.branch_scales[1]}"))
        return add_node("Add", tensor, branch)

    def _add_attention(self, tensor: str, prefix: str, names: _LayerNames, key_bias: str) -> str:
        add_node, add_constant = self.builder.add_node, self.builder.add_constant
        query = self.add_linear(tensor, f"{prefix}.{names.query}")
        key = self.add_linear(tensor, f"{prefix}.{names.key}", names.has_key_bias)
        value = self.add_linear(tensor, f"{prefix}.{names.value}")
        width = self.builder.weights[f"{prefix}.{names.query}.weight"].shape[-1]
        head_width = width // self.head_count
        head_shape = add_constant([0, 0, self.head_count, head_width])
        query = add_node("Mul", query, add_constant(head_width**-0.5, np.float32))
        query = add_node("Transpose", add_node("Reshape", query, head_shape), perm=[0, 2, 1, 3])
        key = add_node("Transpose", add_node("Reshape", key, head_shape), perm=[0, 2, 3, 1])
        value = add_node("Transpose", add_node("Reshape", value, head_shape), perm=[0, 2, 1, 3])
        logits = add_node("MatMul", query, key)
        if key_bias:
            logits = add_node("Add", logits, key_bias)
        attention = add_node("Softmax", logits, axis=-1)
        mixed = add_node("Transpose", add_node("MatMul", attention, value), perm=[0, 2, 1, 3])
        mixed = add_node("Reshape", mixed, add_constant([0, 0, width]))
        return self.add_linear(mixed, f"{prefix}.{names.attention_output}")


# DINOv2


def build_dinov2(builder: TrunkBuilder, read_weight: WeightReader, config: HubModelConfig) -> int:
    """Add DINOv2, whose features are the class token and the mean patch token, concatenated.

    The position embeddings are interpolated to the recipe's size. Pixels beyond the last whole
    patch are ignored.
    """
    add_node, add_constant = builder.add_node, builder.add_constant
    encoder = _EncoderBuilder(builder, read_weight, config.head_count, config.layer_norm_eps)
    tensor = builder.add_input_scaling()
    builder.begin_block("stem")
    kernel_name = encoder.add_weight("embeddings.patch_embeddings.projection.weight")
    bias_name = encoder.add_weight("embeddings.patch_embeddings.projection.bias")
    width, _, _, patch_side = builder.weights[kernel_name].shape
    row_count, column_count = (side // patch_side for side in builder.recipe.shape[:2])
    if not row_count * column_count:
        raise InvalidInputError(
            f"size must be at least {patch_side}, the side of a patch, "
            f"got {min(builder.recipe.shape[:2])}"
        )
    patch_shape = [patch_side, patch_side]
    tensor = add_node(
        "Conv", tensor, kernel_name, bias_name, kernel_shape=patch_shape, strides=patch_shape
    )
    tensor = add_node("Reshape", tensor, add_constant([0, width, row_count * column_count]))
    tensor = add_node("Transpose", tensor, perm=[0, 2, 1])
    # The class token is constant, so it is a zero token with its value in the position embedding.
    tensor = add_node("Pad", tensor, add_constant([0, 1, 0, 0, 0, 0]))
    (positions,) = read_weight("embeddings.position_embeddings")
    grid_side = round((len(positions) - 1) ** 0.5)
    grid = positions[1:].reshape(grid_side, grid_side, width)
    grid = _resize_first_axis(_resize_first_axis(grid, row_count).swapaxes(0, 1), column_count)
    class_token = positions[:1] + read_weight("embeddings.cls_token")[0]
    positions = np.concatenate([class_token, grid.swapaxes(0, 1).reshape(-1, width)])
    tensor = add_node("Add", tensor, builder.add_trainable_weight("positions", positions))
    for index in range(config.num_hidden_layers):
        builder.begin_block(f"layer{index + 1}")
        tensor = encoder.add_layer(tensor, f"encoder.layer.{index}", _DINOV2_LAYER)
    builder.begin_block("top")
    tensor = encoder.add_layer_norm(tensor, "layernorm")
    class_features = add_node("Gather", tensor, add_constant(0), axis=1)
    patch_range = map(add_constant, ([1], [len(positions)], [1]))  # start, end and axis
    patch_features = add_node(
        "ReduceMean", add_node("Slice", tensor, *patch_range), axes=[1], keepdims=0
    )
    add_node("Concat", class_features, patch_features, axis=1)
    return int(2 * width)


def _resize_first_axis(grid: Array, length: int) -> Array:
    """Resize the first of three axes by bicubic interpolation.

    This uses only element-wise arithmetic, so that every processor produces the same bytes.
    """
    positions = (np.arange(length) + 0.5) * (len(grid) / length) - 0.5
    resized = np.zeros((length, *grid.shape[1:]))
    for offset in (-1, 0, 1, 2):
        indices = np.floor(positions).astype(int) + offset
        distance = np.abs(positions - indices)
        inner = ((_BICUBIC_SHARPNESS + 2) * distance - _BICUBIC_SHARPNESS - 3) * distance * distance
        outer = (((distance - 5) * distance + 8) * distance - 4) * _BICUBIC_SHARPNESS
        tap_weights = np.where(distance <= 1, inner + 1, outer)
        resized += tap_weights[:, None, None] * grid[indices.clip(0, len(grid) - 1)]
    return resized.astype(np.float32)


# Whisper

# The last features, of which the first is the mean level.
WHISPER_LEVEL_FEATURE_COUNT = 2 * (WIDEBAND_COLUMN_COUNT - LEVEL_COLUMN)
_WHISPER_LAYER_COUNT = 2  # later layers are specific to speech
_DEVIATION_SCALE = 2.0  # gives the deviations a spread like that of the means
_PADDING_LOGIT = -1e4
_MASK_GAIN = 1e4  # raises the lowest weight of a frame of sound above 1


def build_whisper_encoder(
    builder: TrunkBuilder, read_weight: WeightReader, config: HubModelConfig
) -> int:
    """Add the first layers of Whisper's encoder, for the `wideband` front end.

    Padding is masked throughout, so a clip's features do not depend on the recipe's length. They
    are the weighted mean and deviation over time of each layer's normalised output, followed by
    the mean and the maximum of the level and of the bands above 8 kHz.
    """
    add_node, add_constant = builder.add_node, builder.add_constant
    encoder = _EncoderBuilder(
        builder,
        lambda name: read_weight(f"model.encoder.{name}"),
        config.head_count,
        config.layer_norm_eps,
    )
    frame_count = builder.recipe.shape[0]
    columns = builder.add_input_scaling()  # (batch, columns, frames)
    frame_weights = _add_slice(builder, columns, 1, WEIGHT_COLUMN, LEVEL_COLUMN)
    frame_weights = add_node("Relu", frame_weights)
    one = add_constant(1, np.float32)
    mask = add_node(
        "Min", add_node("Mul", frame_weights, add_constant(_MASK_GAIN, np.float32)), one
    )
    key_bias = add_node("Sub", one, _add_slice(builder, mask, 2, 0, frame_count, step=2))
    key_bias = add_node("Mul", key_bias, add_constant(_PADDING_LOGIT, np.float32))
    key_bias = add_node("Unsqueeze", key_bias, add_constant([1]))
    token_weights = _add_slice(builder, frame_weights, 2, 0, frame_count, step=2)
    token_weights = _add_unit_sum(builder, token_weights)

    def add_convolution(tensor: str, name: str, stride: int) -> str:
        weight_names = encoder.add_weight(f"{name}.weight"), encoder.add_weight(f"{name}.bias")
        attributes = {"kernel_shape": [3], "pads": [1, 1], "strides": [stride]}
        return encoder.add_gelu(add_node("Conv", tensor, *weight_names, **attributes))

    builder.begin_block("stem")
    tensor = add_convolution(_add_slice(builder, columns, 1, 0, WHISPER_BAND_COUNT), "conv1", 1)
    tensor = add_convolution(add_node("Mul", tensor, mask), "conv2", 2)
    positions = encoder.read_weight("embed_positions.weight")[: (frame_count + 1) // 2].copy()
    builder.weights["positions"] = positions
    width = positions.shape[1]
    tensor = add_node("Add", add_node("Transpose", tensor, perm=[0, 2, 1]), "positions")
    parts = []
    for index in range(_WHISPER_LAYER_COUNT):
        builder.begin_block(f"layer{index + 1}")
        tensor = encoder.add_layer(tensor, f"layers.{index}", _WHISPER_LAYER, key_bias)
        unit_scale = add_constant(np.ones(width), np.float32)
        normalised = add_node("LayerNormalization", tensor, unit_scale, axis=-1)
        mean = add_node("MatMul", token_weights, normalised)
        offsets = add_node("Sub", normalised, mean)
        variance = add_node("MatMul", token_weights, add_node("Mul", offsets, offsets))
        deviation = add_node("Sqrt", add_node("Add", variance, add_constant(1e-8, np.float32)))
        parts += [mean, add_node("Mul", deviation, add_constant(_DEVIATION_SCALE, np.float32))]

    # With a wider model, the first parts are left out, or summaries would have no covariances.
    extra_width = WHISPER_LEVEL_FEATURE_COUNT
    parts = parts[-max(1, (MAX_FULL_SCATTER_WIDTH - extra_width) // width) :]
    feature_count = int(len(parts) * width + extra_width)
    extras = _add_slice(builder, columns, 1, LEVEL_COLUMN, WIDEBAND_COLUMN_COUNT)
    extras = add_node("Transpose", extras, perm=[0, 2, 1])
    parts.append(add_node("MatMul", _add_unit_sum(builder, frame_weights), extras))
    parts.append(add_node("ReduceMax", extras, axes=[1]))
    builder.add_flatten(add_node("Concat", *parts, axis=2))
    return feature_count


def _add_slice(
    builder: TrunkBuilder, tensor: str, axis: int, start: int, stop: int, step: int = 1
) -> str:
    arguments = (builder.add_constant([value]) for value in (start, stop, axis, step))
    return builder.add_node("Slice", tensor, *arguments)


def _add_unit_sum(builder: TrunkBuilder, weights: str) -> str:
    """Scale `weights` to a sum of 1 along their last axis."""
    total = builder.add_node("ReduceSum", weights, builder.add_constant([-1]))
    total = builder.add_node("Max", total, builder.add_constant(1e-12, np.float32))
    return builder.add_node("Div", weights, total)
