"""Builds a trunk's ONNX graph layer by layer, from the standard operators that exporters use."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opl.trainers.core.model import (
    FEATURES_NAME,
    INPUT_NAME,
    Architecture,
    Array,
    Recipe,
    Trunk,
    WeightBlock,
)
from opl.trainers.models.recipes import MEAN_WEIGHT_NAME, STD_WEIGHT_NAME, create_scaling_weights

OPSET_VERSION = 17
IR_VERSION = 8  # released with opset 17; old runtimes reject the newest IR version

_INPUT_ELEMENT_TYPES = {"image": TensorProto.UINT8, "text": TensorProto.INT32}


def create_input_info(recipe: Recipe) -> onnx.ValueInfoProto:
    """Declare the graph input for a batch of samples that were decoded with `recipe`."""
    shape = ("tokens",) if recipe.kind == "text" else recipe.shape
    element_type = _INPUT_ELEMENT_TYPES.get(recipe.kind, TensorProto.FLOAT)
    return helper.make_tensor_value_info(INPUT_NAME, element_type, ["batch", *shape])


def create_weight_info(name: str, value: Array) -> onnx.ValueInfoProto:
    """Declare a graph input with the type and shape of `value`."""
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element_type, value.shape)


def create_onnx_model(graph: onnx.GraphProto, opset: int = OPSET_VERSION) -> onnx.ModelProto:
    return helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", opset)]
    )


class TrunkBuilder:
    """Accumulates the nodes and weights of a trunk.

    Each layer method takes the name of its input tensor and returns the name of its output.
    Weights are named as in PyTorch, and belong to the block of the latest `begin_block`.
    Tensor names and random weights depend on the order of the calls, and so does `Trunk.digest`.
    """

    def __init__(self, recipe: Recipe, seed: int = 0) -> None:
        self.recipe = recipe
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.weights: dict[str, Array] = {}
        self.statistics: list[tuple[str, str]] = []
        self._bit_generator = np.random.PCG64(seed)
        self._blocks: list[tuple[str, list[str]]] = []  # (block name, weight names)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output_name = f"opl.{op_type}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output_name], **attributes))
        return output_name

    def add_constant(self, value: Any, dtype: type[np.generic] = np.int64) -> str:
        name = f"opl.constant.{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def draw_integers(self, shape: tuple[int, ...], dtype: type[np.unsignedinteger]) -> Array:
        """Return uniform integers of `dtype` from raw bits, whose stream numpy keeps stable."""
        count = math.prod(shape)
        words = self._bit_generator.random_raw(math.ceil(count * np.dtype(dtype).itemsize / 8))
        return words.view(dtype)[:count].reshape(shape)

    def begin_block(self, name: str) -> None:
        self._blocks.append((name, []))

    def add_trainable_weight(self, name: str, value: Array) -> str:
        self.weights[name] = value
        _, block_weight_names = self._blocks[-1]
        block_weight_names.append(name)
        return name

    def add_input_scaling(self) -> str:
        """Apply the recipe's `mean`, `std` and `layout` to the graph input."""
        recipe = self.recipe
        self.weights.update(create_scaling_weights(recipe))
        tensor = INPUT_NAME
        if recipe.kind == "image":
            tensor = self.add_node("Cast", tensor, to=TensorProto.FLOAT)
        tensor = self.add_node("Sub", tensor, MEAN_WEIGHT_NAME)
        tensor = self.add_node("Div", tensor, STD_WEIGHT_NAME)
        rank = len(recipe.shape)
        if recipe.layout == "channels_first" and rank > 1:
            tensor = self.add_node("Transpose", tensor, perm=[0, rank, *range(1, rank)])
        return tensor

    def add_conv(
        self,
        tensor: str,
        name: str,
        channels: tuple[int, int],
        kernel_shape: tuple[int, ...],
        *,
        stride: int = 1,
        groups: int = 1,
        has_bias: bool = False,
        gain: float = 1.0,
    ) -> str:
        """Add a convolution with "same" padding. `channels` is (input, output)."""
        input_channels, output_channels = channels
        weight_shape = (output_channels, input_channels // groups, *kernel_shape)
        return self.add_node(
            "Conv",
            tensor,
            *self._add_kernel_weights(name, weight_shape, has_bias, gain),
            dilations=[1] * len(kernel_shape),
            group=groups,
            kernel_shape=kernel_shape,
            pads=[size // 2 for size in kernel_shape] * 2,
            strides=[stride] * len(kernel_shape),
        )

    def add_dense(self, tensor: str, name: str, widths: tuple[int, int]) -> str:
        """Add a fully connected layer. `widths` is (input, output)."""
        weight_names = self._add_kernel_weights(name, widths[::-1], has_bias=True)
        return self.add_node("Gemm", tensor, *weight_names, transB=1)

    def add_batch_norm(self, tensor: str, name: str, channels: int) -> str:
        scale, shift = self._add_affine_weights(name, (channels,))
        mean, variance = f"{name}.running_mean", f"{name}.running_var"
        self.weights[mean] = np.zeros(channels, np.float32)
        self.weights[variance] = np.ones(channels, np.float32)
        self.statistics.append((mean, variance))
        return self.add_node(
            "BatchNormalization", tensor, scale, shift, mean, variance, epsilon=1e-5, momentum=0.9
        )

    def add_group_norm(self, tensor: str, name: str, channels: int, groups: int) -> str:
        """Add GroupNorm of a 2-D feature map, which in opset 17 is InstanceNorm of the groups."""
        normalised = self.add_node(
            "InstanceNormalization",
            self.add_node("Reshape", tensor, self.add_constant([0, groups, -1])),
            self.add_constant([1] * groups, np.float32),
            self.add_constant([0] * groups, np.float32),
            epsilon=1e-5,
        )
        scale, shift = self._add_affine_weights(name, (channels, 1, 1))
        normalised = self.add_node("Reshape", normalised, self.add_node("Shape", tensor))
        return self.add_node("Add", self.add_node("Mul", normalised, scale), shift)

    def add_pool(self, op_type: str, tensor: str, kernel_shape: tuple[int, ...]) -> str:
        """Add pooling over non-overlapping windows, without padding."""
        return self.add_node(
            op_type,
            tensor,
            kernel_shape=kernel_shape,
            pads=[0, 0] * len(kernel_shape),
            strides=kernel_shape,
        )

    def add_flatten(self, tensor: str) -> str:
        return self.add_node("Flatten", tensor, axis=1)

    def build_trunk(self, name: str, width: int, *, frozen_reason: str = "") -> Trunk:
        """Return the trunk, with the output of the last node as its features."""
        self.nodes[-1].output[0] = FEATURES_NAME
        weight_infos = [
            create_weight_info(weight_name, value) for weight_name, value in self.weights.items()
        ]
        graph = helper.make_graph(
            self.nodes,
            name,
            [create_input_info(self.recipe), *weight_infos],
            [helper.make_tensor_value_info(FEATURES_NAME, TensorProto.FLOAT, ["batch", width])],
            self.constants,
        )
        architecture = Architecture(
            name=name,
            recipe=self.recipe,
            width=width,
            blocks=tuple(
                WeightBlock(name=block_name, weights=tuple(weight_names))
                for block_name, weight_names in self._blocks
            ),
            statistics=tuple(self.statistics),
            frozen=frozen_reason,
        )
        return Trunk(architecture, create_onnx_model(graph).SerializeToString(), self.weights)

    def _add_affine_weights(self, name: str, shape: tuple[int, ...]) -> tuple[str, str]:
        return (
            self.add_trainable_weight(f"{name}.weight", np.ones(shape, np.float32)),
            self.add_trainable_weight(f"{name}.bias", np.zeros(shape, np.float32)),
        )

    def _add_kernel_weights(
        self, name: str, shape: tuple[int, ...], has_bias: bool, gain: float = 1.0
    ) -> list[str]:
        """Add a kernel with He uniform initialisation, and optionally a zero bias."""
        # numpy guarantees a stable stream only for raw bits, so this takes the top 24 of each 64.
        draws = self._bit_generator.random_raw(math.prod(shape)) >> np.uint64(40)
        draws = draws.astype(np.float32)
        bound = np.float32(gain * math.sqrt(6 / math.prod(shape[1:])))
        kernel = (draws / np.float32(1 << 23) - np.float32(1)) * bound
        names = [self.add_trainable_weight(f"{name}.weight", kernel.reshape(shape))]
        if has_bias:
            names.append(self.add_trainable_weight(f"{name}.bias", np.zeros(shape[0], np.float32)))
        return names
