"""The layers of every network that opl builds itself.

Each `build_*` function appends layers to `builder`, starting at the input `tensor`, and returns
the number of features. ResNet-18 and the MobileNets use timm's weight names, so that its files
load.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.models.builder import TrunkBuilder

# Sequential networks

_CNN_MAX_GRID_SIDE = 4  # of the feature map that `cnn` outputs, so that a scatter stays small
# GroupNorm cancels a kernel's scale, so a larger kernel only makes steps relatively smaller. With
# a gain of 1, Adam's first steps make all thirteen layers permanently ignore their input.
_VGG_GAIN = 10.0


def build_cnn(builder: TrunkBuilder, tensor: str) -> int:
    """Add three stages of convolution and max pooling, for images or spectrograms."""
    recipe = builder.recipe
    if recipe.kind == "audio":
        tensor = builder.add_node("Unsqueeze", tensor, builder.add_constant([1]))
        map_shape = recipe.shape[::-1]
        channels = 1
    else:
        map_shape = recipe.shape[:2]
        channels = recipe.shape[2]
    for stage, width in enumerate((32, 64, 64), 1):
        builder.begin_block(f"conv{stage}")
        tensor = builder.add_conv(tensor, f"conv{stage}", (channels, width), (3, 3), has_bias=True)
        tensor = builder.add_node("Relu", tensor)
        window = tuple(min(side, 2) for side in map_shape)
        tensor = builder.add_pool("MaxPool", tensor, window)
        map_shape = _compute_pooled_shape(map_shape, window)
        channels = width
    if recipe.kind == "image":
        _initialise_image_filters(builder.weights, input_channels=recipe.shape[2])
    window = tuple(math.ceil(side / _CNN_MAX_GRID_SIDE) for side in map_shape)
    if max(window) > 1:
        tensor = builder.add_pool("AveragePool", tensor, window)
    builder.add_flatten(tensor)
    return channels * math.prod(_compute_pooled_shape(map_shape, window))


def _compute_pooled_shape(shape: tuple[int, ...], window: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side // stride for side, stride in zip(shape, window, strict=True))


def build_vgg16(builder: TrunkBuilder, tensor: str) -> int:
    """Add VGG-16's thirteen convolutions at half their width, each with GroupNorm."""
    channels = builder.recipe.shape[-1]
    for stage, (width, depth) in enumerate(((32, 2), (64, 2), (128, 3), (256, 3), (256, 3)), 1):
        name = f"stage{stage}"
        builder.begin_block(name)
        for layer in range(1, depth + 1):
            tensor = builder.add_conv(
                tensor, f"{name}.conv{layer}", (channels, width), (3, 3), gain=_VGG_GAIN
            )
            tensor = builder.add_group_norm(tensor, f"{name}.norm{layer}", width, groups=8)
            tensor = builder.add_node("Relu", tensor)
            channels = width
        tensor = builder.add_pool("MaxPool", tensor, (2, 2))
    if max(builder.recipe.shape[:2]) >= 64:  # smaller images are already pooled to 1×1
        tensor = builder.add_node("GlobalAveragePool", tensor)
    builder.add_flatten(tensor)
    return channels


def build_cnn1d(builder: TrunkBuilder, tensor: str) -> int:
    """Add three 1-D convolutions, followed by the mean and the maximum over time."""
    step_count, channels = builder.recipe.shape
    for stage, width in enumerate((64, 128, 256), 1):
        if stage > 1 and step_count > 1:
            tensor = builder.add_pool("MaxPool", tensor, (2,))
            step_count //= 2
        builder.begin_block(f"conv{stage}")
        tensor = builder.add_conv(tensor, f"conv{stage}", (channels, width), (5,), has_bias=True)
        tensor = builder.add_node("Relu", tensor)
        channels = width
    mean = builder.add_pool("AveragePool", tensor, (step_count,))
    maximum = builder.add_pool("MaxPool", tensor, (step_count,))
    builder.add_flatten(builder.add_node("Concat", mean, maximum, axis=1))
    return 2 * channels


def build_mlp(builder: TrunkBuilder, tensor: str) -> int:
    """Add two fully connected layers."""
    (input_width,) = builder.recipe.shape
    for layer, width in enumerate((256, 256), 1):
        builder.begin_block(f"dense{layer}")
        tensor = builder.add_dense(tensor, f"dense{layer}", (input_width, width))
        tensor = builder.add_node("Relu", tensor)
        input_width = width
    return input_width


# Data-independent initial filters of `cnn`, for images

_DCT_BASIS = np.array([[0.577, 0.577, 0.577], [0.707, 0.0, -0.707], [0.408, -0.816, 0.408]])
# Each filter is (colour frequency, vertical frequency, horizontal frequency, gain). Greyscale
# images are often outlines on a plain background, where brightness is informative. In colour
# photographs, fine texture is more informative.
_GREYSCALE_FILTERS = (
    *((0, 0, 0, 0.21), (0, 0, 1, 1.1), (0, 1, 0, 1.1), (0, 1, 1, 2.0), (0, 0, 2, 2.0)),
    *((0, 2, 0, 2.0), (0, 1, 2, 2.6), (0, 2, 1, 2.6), (0, 2, 2, 2.9)),
)
_COLOUR_FILTERS = (
    *((0, 0, 0, 0.08), (0, 0, 1, 1.1), (0, 1, 0, 1.1), (0, 1, 1, 3.6), (0, 0, 2, 3.6)),
    *((0, 2, 0, 3.6), (0, 1, 2, 4.7), (0, 2, 1, 4.7), (0, 2, 2, 5.2)),
    *((1, 0, 0, 0.3), (1, 0, 1, 3.6), (1, 1, 0, 3.6)),
    *((2, 0, 0, 0.5), (2, 0, 1, 3.6), (2, 1, 0, 3.6)),
)
# A smoothed tap mixes the centre tap with its own value. These weights preserve its variance.
_CENTRE_TAP_WEIGHT, _OWN_TAP_WEIGHT = np.sqrt([0.7, 0.3])
_BOX_BLUR_WEIGHT = 0.14
_RANDOM_FILTER_WEIGHT = 0.3


def _initialise_image_filters(weights: dict[str, Array], input_channels: int) -> None:
    edge_filters = _create_edge_filters(input_channels)
    weights["conv1.weight"][: len(edge_filters)] = edge_filters
    if input_channels == 3:
        weights["conv2.weight"] = _smooth_filters(weights["conv2.weight"])
        weights["conv3.weight"] = _create_blur_filters(weights["conv3.weight"])


def _create_edge_filters(channel_count: int) -> Array:
    """Return DCT filters as (filters, channels, 3, 3), with their negations for the ReLU.

    Adjacent pixels and colours are so correlated that random filters would all respond mainly to
    brightness. With both signs of each filter, the ReLU discards no information.
    """
    filter_specs: tuple[tuple[int, int, int, float], ...]
    if channel_count == 3:
        colour_basis, filter_specs = _DCT_BASIS, _COLOUR_FILTERS
    else:
        colour_basis, filter_specs = np.ones((1, channel_count)), _GREYSCALE_FILTERS
    filters = np.array(
        [
            gain
            * colour_basis[colour][:, None, None]
            * np.outer(_DCT_BASIS[vertical], _DCT_BASIS[horizontal])
            for colour, vertical, horizontal, gain in filter_specs
        ],
        np.float32,
    )
    return np.concatenate([filters, -filters])


def _smooth_filters(kernel: Array) -> Array:
    """Correlate the taps of random 3×3 filters, to make them tolerant of an edge's position."""
    # In float64 this sum is exact, so every processor produces the same bytes.
    contrasts = kernel - kernel.mean(axis=1, keepdims=True, dtype=np.float64)
    smoothed: Array = _CENTRE_TAP_WEIGHT * contrasts[:, :, 1:2, 1:2] + _OWN_TAP_WEIGHT * contrasts
    return smoothed.astype(np.float32)


def _create_blur_filters(kernel: Array) -> Array:
    """Return filters that mainly blur their own channel, because random mixing loses detail."""
    identity = np.eye(len(kernel), dtype=np.float32)[:, :, None, None]
    random_part = np.float32(_RANDOM_FILTER_WEIGHT) * _smooth_filters(kernel)
    return np.asarray(random_part + np.float32(_BOX_BLUR_WEIGHT) * identity)


# Residual networks


def build_resnet26(builder: TrunkBuilder, tensor: str) -> int:
    """Add three stages of four pre-activation units with weightless shortcuts, for small images."""
    builder.begin_block("block1")
    channels = 16
    tensor = builder.add_conv(tensor, "stem", (builder.recipe.shape[-1], channels), (3, 3))
    for stage, width in enumerate((16, 32, 64), 1):
        if stage > 1:
            builder.begin_block(f"block{stage}")
        for unit_index in range(4):
            name = f"block{stage}.{unit_index}"
            stride = width // channels
            branch = _add_batch_norm_and_activation(builder, tensor, f"{name}.bn1", channels)
            branch = builder.add_conv(
                branch, f"{name}.conv1", (channels, width), (3, 3), stride=stride
            )
            branch = _add_batch_norm_and_activation(builder, branch, f"{name}.bn2", width)
            branch = builder.add_conv(branch, f"{name}.conv2", (width, width), (3, 3))
            if stride > 1:
                channel_padding = builder.add_constant([0, 0, 0, 0, 0, width - channels, 0, 0])
                tensor = builder.add_pool("AveragePool", tensor, (2, 2))
                tensor = builder.add_node("Pad", tensor, channel_padding)
            tensor = builder.add_node("Add", branch, tensor)
            channels = width
    tensor = _add_batch_norm_and_activation(builder, tensor, "bn", channels)
    builder.add_flatten(builder.add_node("GlobalAveragePool", tensor))
    return channels


def build_resnet18(builder: TrunkBuilder, tensor: str) -> int:
    builder.begin_block("stem")
    channels = 64
    input_channels = builder.recipe.shape[-1]
    tensor = builder.add_conv(tensor, "conv1", (input_channels, channels), (7, 7), stride=2)
    tensor = _add_batch_norm_and_activation(builder, tensor, "bn1", channels)
    tensor = builder.add_node(
        "MaxPool", tensor, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]
    )
    for stage, width in enumerate((64, 128, 256, 512), 1):
        builder.begin_block(f"layer{stage}")
        for unit_index in range(2):
            name = f"layer{stage}.{unit_index}"
            stride = width // channels
            branch = builder.add_conv(
                tensor, f"{name}.conv1", (channels, width), (3, 3), stride=stride
            )
            branch = _add_batch_norm_and_activation(builder, branch, f"{name}.bn1", width)
            branch = builder.add_conv(branch, f"{name}.conv2", (width, width), (3, 3))
            branch = builder.add_batch_norm(branch, f"{name}.bn2", width)
            if stride > 1:
                tensor = builder.add_conv(
                    tensor, f"{name}.downsample.0", (channels, width), (1, 1), stride=stride
                )
                tensor = builder.add_batch_norm(tensor, f"{name}.downsample.1", width)
            tensor = builder.add_node("Relu", builder.add_node("Add", branch, tensor))
            channels = width
    builder.add_flatten(builder.add_node("GlobalAveragePool", tensor))
    return channels


_Activation = Literal["Relu", "Relu6", "HardSwish"]


def _add_batch_norm_and_activation(
    builder: TrunkBuilder, tensor: str, name: str, channels: int, activation: _Activation = "Relu"
) -> str:
    tensor = builder.add_batch_norm(tensor, name, channels)
    if activation == "Relu6":
        minimum = builder.add_constant(0, np.float32)
        maximum = builder.add_constant(6, np.float32)
        return builder.add_node("Clip", tensor, minimum, maximum)
    return builder.add_node(activation, tensor)


# MobileNets


@dataclass(frozen=True)
class _MobileNetUnit:
    """One inverted residual unit."""

    hidden_channels: int
    output_channels: int
    stride: int = 1
    kernel_side: int = 3
    activation: _Activation = "Relu6"
    squeeze_channels: int = 0  # inside squeeze-and-excitation; 0 if the unit has none


_MOBILENETV2_STAGES = (
    (_MobileNetUnit(32, 16),),
    (_MobileNetUnit(96, 24, stride=2), _MobileNetUnit(144, 24)),
    (_MobileNetUnit(144, 32, stride=2), *[_MobileNetUnit(192, 32)] * 2),
    (_MobileNetUnit(192, 64, stride=2), *[_MobileNetUnit(384, 64)] * 3),
    (_MobileNetUnit(384, 96), *[_MobileNetUnit(576, 96)] * 2),
    (_MobileNetUnit(576, 160, stride=2), *[_MobileNetUnit(960, 160)] * 2),
    (_MobileNetUnit(960, 320),),
)
_MOBILENETV3_SMALL_STAGES = (
    (_MobileNetUnit(16, 16, 2, 3, "Relu", 8),),
    (_MobileNetUnit(72, 24, 2, 3, "Relu"), _MobileNetUnit(88, 24, 1, 3, "Relu")),
    (
        _MobileNetUnit(96, 40, 2, 5, "HardSwish", 24),
        *[_MobileNetUnit(240, 40, 1, 5, "HardSwish", 64)] * 2,
    ),
    (
        _MobileNetUnit(120, 48, 1, 5, "HardSwish", 32),
        _MobileNetUnit(144, 48, 1, 5, "HardSwish", 40),
    ),
    (
        _MobileNetUnit(288, 96, 2, 5, "HardSwish", 72),
        *[_MobileNetUnit(576, 96, 1, 5, "HardSwish", 144)] * 2,
    ),
)
_MOBILENETV3_LARGE_STAGES = (
    (_MobileNetUnit(16, 16, 1, 3, "Relu"),),
    (_MobileNetUnit(64, 24, 2, 3, "Relu"), _MobileNetUnit(72, 24, 1, 3, "Relu")),
    (_MobileNetUnit(72, 40, 2, 5, "Relu", 24), *[_MobileNetUnit(120, 40, 1, 5, "Relu", 32)] * 2),
    (
        _MobileNetUnit(240, 80, 2, 3, "HardSwish"),
        _MobileNetUnit(200, 80, 1, 3, "HardSwish"),
        *[_MobileNetUnit(184, 80, 1, 3, "HardSwish")] * 2,
    ),
    (
        _MobileNetUnit(480, 112, 1, 3, "HardSwish", 120),
        _MobileNetUnit(672, 112, 1, 3, "HardSwish", 168),
    ),
    (
        _MobileNetUnit(672, 160, 2, 5, "HardSwish", 168),
        *[_MobileNetUnit(960, 160, 1, 5, "HardSwish", 240)] * 2,
    ),
)


def build_mobilenetv2(builder: TrunkBuilder, tensor: str) -> int:
    tensor = _add_mobilenet_stages(builder, tensor, _MOBILENETV2_STAGES, "Relu6")
    builder.begin_block("top")
    tensor = builder.add_conv(tensor, "conv_head", (320, 1280), (1, 1))
    tensor = _add_batch_norm_and_activation(builder, tensor, "bn2", 1280, "Relu6")
    builder.add_flatten(builder.add_node("GlobalAveragePool", tensor))
    return 1280


def build_mobilenetv3_small(builder: TrunkBuilder, tensor: str) -> int:
    return _build_mobilenetv3(builder, tensor, _MOBILENETV3_SMALL_STAGES, width=1024)


def build_mobilenetv3_large(builder: TrunkBuilder, tensor: str) -> int:
    return _build_mobilenetv3(builder, tensor, _MOBILENETV3_LARGE_STAGES, width=1280)


def _build_mobilenetv3(
    builder: TrunkBuilder, tensor: str, stages: tuple[tuple[_MobileNetUnit, ...], ...], width: int
) -> int:
    tensor = _add_mobilenet_stages(builder, tensor, stages, "HardSwish")
    builder.begin_block("top")
    name = f"blocks.{len(stages)}.0"
    channels = stages[-1][-1].output_channels
    hidden_channels = 6 * channels
    tensor = builder.add_conv(tensor, f"{name}.conv", (channels, hidden_channels), (1, 1))
    tensor = _add_batch_norm_and_activation(
        builder, tensor, f"{name}.bn1", hidden_channels, "HardSwish"
    )
    tensor = builder.add_node("GlobalAveragePool", tensor)
    tensor = builder.add_conv(tensor, "conv_head", (hidden_channels, width), (1, 1), has_bias=True)
    builder.add_flatten(builder.add_node("HardSwish", tensor))
    return width


def _add_mobilenet_stages(
    builder: TrunkBuilder,
    tensor: str,
    stages: tuple[tuple[_MobileNetUnit, ...], ...],
    stem_activation: _Activation,
) -> str:
    builder.begin_block("stem")
    channels = stages[0][0].hidden_channels
    input_channels = builder.recipe.shape[-1]
    tensor = builder.add_conv(tensor, "conv_stem", (input_channels, channels), (3, 3), stride=2)
    tensor = _add_batch_norm_and_activation(builder, tensor, "bn1", channels, stem_activation)
    for stage_index, units in enumerate(stages):
        builder.begin_block(f"stage{stage_index + 1}")
        for unit_index, unit in enumerate(units):
            name = f"blocks.{stage_index}.{unit_index}"
            tensor = _add_inverted_residual(builder, tensor, name, channels, unit)
            channels = unit.output_channels
    return tensor


def _add_inverted_residual(
    builder: TrunkBuilder, tensor: str, name: str, input_channels: int, unit: _MobileNetUnit
) -> str:
    norm_names = (f"{name}.bn{number}" for number in (1, 2, 3))
    hidden_channels = unit.hidden_channels
    has_expansion = hidden_channels != input_channels
    branch = tensor
    if has_expansion:
        branch = builder.add_conv(
            branch, f"{name}.conv_pw", (input_channels, hidden_channels), (1, 1)
        )
        branch = _add_batch_norm_and_activation(
            builder, branch, next(norm_names), hidden_channels, unit.activation
        )
    branch = builder.add_conv(
        branch,
        f"{name}.conv_dw",
        (hidden_channels, hidden_channels),
        (unit.kernel_side, unit.kernel_side),
        stride=unit.stride,
        groups=hidden_channels,
    )
    branch = _add_batch_norm_and_activation(
        builder, branch, next(norm_names), hidden_channels, unit.activation
    )
    if unit.squeeze_channels:
        branch = _add_squeeze_excitation(
            builder, branch, f"{name}.se", hidden_channels, unit.squeeze_channels
        )
    projection_name = f"{name}.conv_pwl" if has_expansion else f"{name}.conv_pw"
    branch = builder.add_conv(
        branch, projection_name, (hidden_channels, unit.output_channels), (1, 1)
    )
    branch = builder.add_batch_norm(branch, next(norm_names), unit.output_channels)
    has_shortcut = unit.stride == 1 and input_channels == unit.output_channels
    return builder.add_node("Add", branch, tensor) if has_shortcut else branch


def _add_squeeze_excitation(
    builder: TrunkBuilder, tensor: str, name: str, channels: int, squeeze_channels: int
) -> str:
    gate = builder.add_node("GlobalAveragePool", tensor)
    gate = builder.add_conv(
        gate, f"{name}.conv_reduce", (channels, squeeze_channels), (1, 1), has_bias=True
    )
    gate = builder.add_node("Relu", gate)
    gate = builder.add_conv(
        gate, f"{name}.conv_expand", (squeeze_channels, channels), (1, 1), has_bias=True
    )
    gate = builder.add_node("HardSigmoid", gate, alpha=1 / 6)
    return builder.add_node("Mul", tensor, gate)


# Each unit is (output channels, kernel side, stride).
_MOBILENETV4_SMALL_PLAIN_STAGES = (((32, 3, 2), (32, 1, 1)), ((96, 3, 2), (64, 1, 1)))


@dataclass(frozen=True)
class _UniversalUnit:
    """One universal inverted bottleneck. A kernel side of 0 omits that depthwise convolution."""

    first_kernel_side: int
    middle_kernel_side: int
    hidden_channels: int
    output_channels: int
    stride: int = 1


_MOBILENETV4_SMALL_UNIVERSAL_STAGES = (
    (
        _UniversalUnit(5, 5, 192, 96, stride=2),
        *[_UniversalUnit(0, 3, 192, 96)] * 4,
        _UniversalUnit(3, 0, 384, 96),
    ),
    (
        _UniversalUnit(3, 3, 576, 128, stride=2),
        _UniversalUnit(5, 5, 512, 128),
        _UniversalUnit(0, 5, 512, 128),
        _UniversalUnit(0, 5, 384, 128),
        *[_UniversalUnit(0, 3, 512, 128)] * 2,
    ),
)


def build_mobilenetv4_small(builder: TrunkBuilder, tensor: str) -> int:
    builder.begin_block("stem")
    channels = 32
    input_channels = builder.recipe.shape[-1]
    tensor = builder.add_conv(tensor, "conv_stem", (input_channels, channels), (3, 3), stride=2)
    tensor = _add_batch_norm_and_activation(builder, tensor, "bn1", channels)
    for stage_index, layers in enumerate(_MOBILENETV4_SMALL_PLAIN_STAGES):
        builder.begin_block(f"stage{stage_index + 1}")
        for unit_index, (width, side, stride) in enumerate(layers):
            name = f"blocks.{stage_index}.{unit_index}"
            tensor = builder.add_conv(
                tensor, f"{name}.conv", (channels, width), (side, side), stride=stride
            )
            tensor = _add_batch_norm_and_activation(builder, tensor, f"{name}.bn1", width)
            channels = width
    for stage_index, units in enumerate(_MOBILENETV4_SMALL_UNIVERSAL_STAGES, 2):
        builder.begin_block(f"stage{stage_index + 1}")
        for unit_index, unit in enumerate(units):
            name = f"blocks.{stage_index}.{unit_index}"
            tensor = _add_universal_bottleneck(builder, tensor, name, channels, unit)
            channels = unit.output_channels
    builder.begin_block("top")
    tensor = builder.add_conv(tensor, "blocks.4.0.conv", (channels, 960), (1, 1))
    tensor = _add_batch_norm_and_activation(builder, tensor, "blocks.4.0.bn1", 960)
    tensor = builder.add_node("GlobalAveragePool", tensor)
    tensor = builder.add_conv(tensor, "conv_head", (960, 1280), (1, 1))
    builder.add_flatten(_add_batch_norm_and_activation(builder, tensor, "norm_head", 1280))
    return 1280


def _add_universal_bottleneck(
    builder: TrunkBuilder, tensor: str, name: str, input_channels: int, unit: _UniversalUnit
) -> str:
    def add_layer(
        layer_input: str, part: str, channels: tuple[int, int], side: int = 1, stride: int = 1
    ) -> str:
        groups = channels[0] if side > 1 else 1
        convolved = builder.add_conv(
            layer_input, f"{name}.{part}.conv", channels, (side, side), stride=stride, groups=groups
        )
        return builder.add_batch_norm(convolved, f"{name}.{part}.bn", channels[1])

    hidden_channels = unit.hidden_channels
    branch = tensor
    if unit.first_kernel_side:
        branch = add_layer(branch, "dw_start", (input_channels,) * 2, unit.first_kernel_side)
    branch = add_layer(branch, "pw_exp", (input_channels, hidden_channels))
    branch = builder.add_node("Relu", branch)
    if unit.middle_kernel_side:
        side = unit.middle_kernel_side
        branch = add_layer(branch, "dw_mid", (hidden_channels,) * 2, side, unit.stride)
        branch = builder.add_node("Relu", branch)
    branch = add_layer(branch, "pw_proj", (hidden_channels, unit.output_channels))
    return builder.add_node("Add", branch, tensor) if unit.stride == 1 else branch
