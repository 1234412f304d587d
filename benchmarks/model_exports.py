"""Writes classifiers with real ONNX exporters, as input for `model_imports.py` and the tests.

    python -m benchmarks.model_exports {torchscript,dynamo,keras,sklearn} DIRECTORY

Each exporter needs its own libraries: torch and torchvision (dynamo also onnxscript), tensorflow
and tf2onnx, or skl2onnx.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np


def build_torch_classifiers():
    """Return each model's module and the shape of one sample, by name."""
    import torch
    from torch import nn
    from torchvision import models

    class ResidualClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU())
            self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
            self.norm = nn.BatchNorm2d(8)
            self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
            self.top = nn.Sequential(nn.Dropout(), nn.Linear(128, 4), nn.LogSoftmax(1))

        def forward(self, x):
            x = self.stem(x)
            y = nn.functional.hardswish(self.depthwise(self.norm(x)))
            x = nn.functional.avg_pool2d(x + y * self.excite(y), 2)
            return self.top(x.view(x.size(0), -1))

    class AttentionClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, 16, 4, 4)
            self.token = nn.Parameter(torch.randn(1, 1, 16))
            self.position = nn.Parameter(torch.randn(1, 17, 16))
            self.encoder = nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", batch_first=True)
            self.top = nn.Linear(16, 4)

        def forward(self, x):
            x = self.patches(x).flatten(2).transpose(1, 2)
            x = torch.cat([self.token.expand(x.size(0), -1, -1), x], 1) + self.position
            return self.top(self.encoder(x)[:, 0])

    class RecurrentClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 8, batch_first=True)
            self.top = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))

        def forward(self, x):
            return self.top(self.lstm(x)[0][:, -1])

    class SignalClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv1d(3, 8, 5, 2),
                nn.LeakyReLU(),
                nn.MaxPool1d(2),
                nn.Conv1d(8, 8, 3, groups=2),
                nn.ELU(),
                nn.AdaptiveAvgPool1d(1),
            )
            self.top = nn.Linear(8, 1)

        def forward(self, x):
            return self.top(self.layers(x).squeeze(-1)).sigmoid()

    torch.manual_seed(0)
    photo_shape = (3, 64, 64)
    classifiers = {
        "residual": (ResidualClassifier(), (3, 16, 16)),
        "attention": (AttentionClassifier(), (3, 16, 16)),
        "recurrent": (RecurrentClassifier(), (10, 3)),
        "signal": (SignalClassifier(), (3, 32)),
        "resnet18": (models.resnet18(num_classes=4), photo_shape),
        "mobilenetv3": (models.mobilenet_v3_small(num_classes=4), photo_shape),
        "shufflenet": (models.shufflenet_v2_x0_5(num_classes=4), photo_shape),
    }
    for module, shape in classifiers.values():
        with torch.no_grad():  # gives BatchNorm measured statistics, as in a trained model
            for _ in range(30):
                module(torch.rand(4, *shape))
    return classifiers


def export_torch_models(directory, exporter):
    import torch

    is_dynamo = exporter == "dynamo"
    if is_dynamo:
        dynamic_options = {"dynamic_shapes": ({0: "batch"},)}
    else:
        dynamic_options = {"dynamic_axes": {"x": {0: "batch"}}}
    for name, (module, shape) in build_torch_classifiers().items():
        for variant, batch_size, options in (("fixed", 1, {}), ("dynamic", 2, dynamic_options)):
            path = directory / f"{exporter}_{name}_{variant}.onnx"
            example = (torch.rand(batch_size, *shape),)
            torch.onnx.export(
                module.eval(), example, path, input_names=["x"], dynamo=is_dynamo, **options
            )


def export_keras_models(directory):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    image_layers = [
        keras.Input((16, 16, 3)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(8, 3, 2, "same", activation="relu"),
        layers.BatchNormalization(),
        layers.SeparableConv2D(8, 3, activation="relu6"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.5),
        layers.Dense(12, activation="gelu"),
        layers.Dense(4, activation="softmax"),
    ]
    signal_layers = [
        keras.Input((32, 3), batch_size=1),
        layers.Conv1D(8, 5, activation="relu"),
        layers.LayerNormalization(),
        layers.AveragePooling1D(2),
        layers.GlobalMaxPooling1D(),
        layers.Dense(4, activation="softmax"),
    ]
    recurrent_layers = [keras.Input((10, 3)), layers.LSTM(8), layers.Dense(4, activation="softmax")]
    models = {
        "image": keras.Sequential(image_layers),
        "signal": keras.Sequential(signal_layers),
        "recurrent": keras.Sequential(recurrent_layers),
        "mobilenet": keras.applications.MobileNet((64, 64, 3), 0.25, weights=None, classes=4),
    }
    for name, model in models.items():
        # One batch gives BatchNorm measured statistics, as in a trained model.
        for layer in model.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.momentum = 0.0
        batch_size, *sample_shape = model.input_shape
        model(keras.random.uniform((batch_size or 16, *sample_shape)), training=True)
        model.export(directory / f"keras_{name}.onnx", format="onnx", verbose=False)


def export_sklearn_models(directory):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    rows = np.random.default_rng(0).normal(2, 3, (60, 4))
    multiclass_labels = np.array(["Ant", "Bee", "Cow"])[rows[:, :3].argmax(1)]
    binary_labels = np.where(rows[:, 0] > 2, "yes", "no")
    cases = {
        "scaled": (
            make_pipeline(StandardScaler(), LogisticRegression()),
            multiclass_labels,
            np.float32,
        ),
        "binary": (LogisticRegression(), binary_labels, np.float32),
        "double": (LogisticRegression(), multiclass_labels, np.float64),
        "svm": (LinearSVC(), multiclass_labels, np.float32),
        "mlp": (MLPClassifier((8,), random_state=0), multiclass_labels, np.float32),
        "mlp_binary": (MLPClassifier((8,), random_state=0), binary_labels, np.float32),
        "forest": (
            RandomForestClassifier(2, max_depth=2, random_state=0),
            multiclass_labels,
            np.float32,
        ),
    }
    for name, (model, labels, dtype) in cases.items():
        exported = to_onnx(model.fit(rows, labels), rows[:1].astype(dtype))
        (directory / f"sklearn_{name}.onnx").write_bytes(exported.SerializeToString())


_EXPORTERS = {
    "torchscript": partial(export_torch_models, exporter="torchscript"),
    "dynamo": partial(export_torch_models, exporter="dynamo"),
    "keras": export_keras_models,
    "sklearn": export_sklearn_models,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("exporter", choices=_EXPORTERS)
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    _EXPORTERS[arguments.exporter](arguments.directory)


if __name__ == "__main__":
    main()
