"""opl's `cnn` for 32×32 colour images in PyTorch, for the client of a generated Flower app.

PYTHONPATH=examples flower-supernode --node-config 'data="photos.npz" net="flower_net:cnn"' …
"""

from collections import OrderedDict

from torch import nn


def cnn(label_count: int) -> nn.Module:
    """Return a module whose `state_dict` has the names and shapes of opl's arrays."""
    layers = OrderedDict()
    input_channels = 3
    for stage, output_channels in enumerate((32, 64, 64), 1):
        layers[f"conv{stage}"] = nn.Conv2d(input_channels, output_channels, 3, padding=1)
        layers[f"relu{stage}"] = nn.ReLU(inplace=True)
        layers[f"pool{stage}"] = nn.MaxPool2d(2)
        input_channels = output_channels
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Linear(1024, label_count)  # 64 channels of 4×4
    return nn.Sequential(layers)
