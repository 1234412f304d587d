"""PyTorch implementations of the built-in models, with the same weight names."""

import math
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from opl.trainers.core.model import Model, Recipe


def create_sequential(**layers) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class InputScaling(nn.Module):
    """Standardises a channels-last batch, and permutes it to channels first."""

    def __init__(self, recipe: Recipe):
        super().__init__()
        self.register_buffer("mean", torch.zeros(recipe.shape[-1]))
        self.register_buffer("std", torch.ones(recipe.shape[-1]))
        self.axis_order = (0, len(recipe.shape), *range(1, len(recipe.shape)))

    def forward(self, x):
        return ((x.float() - self.mean) / self.std).permute(self.axis_order)


class GridPooling(nn.Module):
    """Averages a feature map down to at most 4×4 cells."""

    def forward(self, x):
        window = [math.ceil(int(size) / 4) for size in x.shape[2:]]
        return functional.avg_pool2d(x, window) if max(window) > 1 else x


class MeanAndMaxPooling(nn.Module):
    """Concatenates each channel's mean and maximum over time."""

    def forward(self, x):
        length = int(x.shape[2])
        return torch.cat([functional.avg_pool1d(x, length), functional.max_pool1d(x, length)], 1)


class PreActivationUnit(nn.Module):
    """A residual unit of resnet26. It halves the resolution if it doubles the channels."""

    def __init__(self, channels, width):
        super().__init__()
        self.added_channels = width - channels
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, width, 3, width // channels, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)

    def forward(self, x):
        y = self.conv1(self.bn1(x).relu_())
        y = self.conv2(self.bn2(y).relu_())
        if self.added_channels:
            x = functional.pad(functional.avg_pool2d(x, 2), (0, 0, 0, 0, 0, self.added_channels))
        return y + x


class InvertedResidual(nn.Sequential):
    """A block of MobileNetV2, with timm's layer names."""

    def __init__(self, channels, width, stride, expansion):
        hidden_width = channels * expansion
        depthwise = nn.Conv2d(
            hidden_width, hidden_width, 3, stride, 1, groups=hidden_width, bias=False
        )
        convs = {"conv_dw": depthwise}
        if expansion > 1:
            convs = {"conv_pw": nn.Conv2d(channels, hidden_width, 1, bias=False), **convs}
        convs["conv_pwl" if expansion > 1 else "conv_pw"] = nn.Conv2d(
            hidden_width, width, 1, bias=False
        )
        layers = OrderedDict()
        for number, (name, conv) in enumerate(convs.items(), 1):
            layers[name] = conv
            layers[f"bn{number}"] = nn.BatchNorm2d(conv.out_channels)
            if number < len(convs):
                layers[f"act{number}"] = nn.ReLU6(inplace=True)
        super().__init__(layers)
        self.has_residual = stride == 1 and channels == width

    def forward(self, x):
        y = super().forward(x)
        return y + x if self.has_residual else y


def build_cnn_layers(channels):
    layers = {}
    for stage, width in enumerate((32, 64, 64), 1):
        layers[f"conv{stage}"] = nn.Conv2d(channels, width, 3, padding=1)
        layers[f"relu{stage}"] = nn.ReLU(inplace=True)
        layers[f"pool{stage}"] = nn.MaxPool2d(2)
        channels = width
    return {**layers, "grid": GridPooling()}


def build_vgg16_layers(channels):
    stages = {}
    for stage, (width, depth) in enumerate(((32, 2), (64, 2), (128, 3), (256, 3), (256, 3)), 1):
        layers = {}
        for number in range(1, depth + 1):
            layers[f"conv{number}"] = nn.Conv2d(channels, width, 3, padding=1, bias=False)
            layers[f"norm{number}"] = nn.GroupNorm(8, width)
            layers[f"relu{number}"] = nn.ReLU(inplace=True)
            channels = width
        stages[f"stage{stage}"] = create_sequential(**layers, pool=nn.MaxPool2d(2))
    return {**stages, "pool": nn.AdaptiveAvgPool2d(1)}


def build_resnet26_layers(channels):
    layers = {"stem": nn.Conv2d(channels, 16, 3, padding=1, bias=False)}
    for stage, (input_width, width) in enumerate(((16, 16), (16, 32), (32, 64)), 1):
        units = [PreActivationUnit(input_width, width)]
        units += [PreActivationUnit(width, width) for _ in range(3)]
        layers[f"block{stage}"] = nn.Sequential(*units)
    return {
        **layers,
        "bn": nn.BatchNorm2d(64),
        "relu": nn.ReLU(inplace=True),
        "pool": nn.AdaptiveAvgPool2d(1),
    }


def build_mobilenetv2_layers(channels):
    stages = []
    previous_width = 32
    for expansion, width, depth, stride in (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ):
        blocks = [InvertedResidual(previous_width, width, stride, expansion)]
        blocks += [InvertedResidual(width, width, 1, expansion) for _ in range(depth - 1)]
        stages.append(nn.Sequential(*blocks))
        previous_width = width
    return {
        "conv_stem": nn.Conv2d(channels, 32, 3, 2, 1, bias=False),
        "bn1": nn.BatchNorm2d(32),
        "act1": nn.ReLU6(inplace=True),
        "blocks": nn.Sequential(*stages),
        "conv_head": nn.Conv2d(320, 1280, 1, bias=False),
        "bn2": nn.BatchNorm2d(1280),
        "act2": nn.ReLU6(inplace=True),
        "pool": nn.AdaptiveAvgPool2d(1),
    }


def build_cnn1d_layers(channels):
    layers = {}
    for stage, width in enumerate((64, 128, 256), 1):
        if stage > 1:
            layers[f"pool{stage}"] = nn.MaxPool1d(2)
        layers[f"conv{stage}"] = nn.Conv1d(channels, width, 5, padding=2)
        layers[f"relu{stage}"] = nn.ReLU(inplace=True)
        channels = width
    return {**layers, "pool": MeanAndMaxPooling()}


def build_mlp_layers(column_count):
    return {
        "dense1": nn.Linear(column_count, 256),
        "relu1": nn.ReLU(inplace=True),
        "dense2": nn.Linear(256, 256),
        "relu2": nn.ReLU(inplace=True),
    }


_LAYER_BUILDERS = {
    "cnn": build_cnn_layers,
    "vgg16": build_vgg16_layers,
    "resnet26": build_resnet26_layers,
    "mobilenetv2": build_mobilenetv2_layers,
    "cnn1d": build_cnn1d_layers,
    "mlp": build_mlp_layers,
}


def build_torch_model(model: Model) -> nn.Module:
    """Return a module with the weights of `model` that maps a decoded batch to the logits."""
    architecture = model.trunk.architecture
    module = create_sequential(
        recipe=InputScaling(architecture.recipe),
        **_LAYER_BUILDERS[architecture.name](architecture.recipe.shape[-1]),
        flatten=nn.Flatten(),
        head=nn.Linear(architecture.width, len(model.head.labels)),
    )
    state = module.state_dict()
    for name, value in model.weights.items():
        state[name].copy_(torch.tensor(value).view_as(state[name]))
    return module
