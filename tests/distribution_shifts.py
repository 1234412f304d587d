"""Small trained models, and Fashion-MNIST samples with input, feature and output shifts."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opl.trainers.core.model import Model
from opl.trainers.core.optimisers import Adam
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.engines.load import load_engine
from opl.trainers.fit import Fit, Practice
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions
from tests import fashion_mnist

ENGINE = load_engine("ort", 1)
LABELS = tuple(sorted(fashion_mnist.LABELS))
LABEL_PERMUTATION = {"coat": "trouser", "trouser": "dress", "dress": "coat"}


class ShiftedImages:
    """`count` images of each label, from index `start`. Implements `Samples`.

    `transform(images, label)` alters the images, and `label_mapping` renames the labels.
    """

    def __init__(
        self, labels=LABELS, start=400, count=50, transform=None, label_mapping=None, part="train"
    ):
        label_mapping = label_mapping or {}
        groups = {}
        for label in labels:
            images = fashion_mnist.load_images(label, part)[start : start + count]
            if transform:
                images = transform(images, label)
            groups[label_mapping.get(label, label)] = images
        self.labels = tuple(sorted(groups))
        self.images = np.concatenate([groups[label] for label in self.labels])[..., None]
        self.targets = np.repeat(range(len(groups)), count)
        self.keys = np.arange(len(self.images))

    def read_batch(self, rows):
        return self.images[rows]

    def write_npz(self, path):
        np.savez(path, x=self.images[..., 0], y=self.targets, classes=self.labels)
        return path


def apply_fog(images, label):
    """Apply an input shift: lower the contrast and raise the brightness."""
    return np.uint8(150 + images * 0.3)


def apply_feature_shift(images, label):
    """Apply a geometric transform that differs for each label, and preserves the grey levels."""
    variants = [
        images[:, ::-1],
        np.rot90(images, 1, (1, 2)),
        np.roll(images, 14, 2),
        np.roll(images, 14, 1),
        images.swapaxes(1, 2),
    ]
    return variants[LABELS.index(label)]


def extract_features(model, samples):
    return ENGINE.create_extractor(model.trunk)(samples.images)


def measure_accuracy(model, labels=LABELS, **shift):
    """Return the accuracy on 100 test images of each label. `shift` goes to `ShiftedImages`."""
    samples = ShiftedImages(labels, 0, 100, part="test", **shift)
    logits = model.head.compute_logits(extract_features(model, samples))
    predicted_labels = np.array(model.head.labels)[logits.argmax(1)]
    return np.mean(predicted_labels == np.array(samples.labels)[samples.targets])


def find_changed_weights(before, after):
    """Return the names of the weights that differ between the two models."""
    return {name for name, value in before.weights.items() if (after.weights[name] != value).any()}


@cache
def get_trained_model(batch_norm=True):
    """Return an imported model of three blocks, trained on the first 400 images of each label."""
    with TemporaryDirectory() as directory:
        path = Path(directory) / "foreign.onnx"
        onnx.save(_build_onnx_model(batch_norm), path)
        model = import_model(path, RecipeOptions(mean=0, std=255))
    model = Model(model.trunk, replace(model.head, labels=LABELS))
    practice = Practice(
        ENGINE,
        model,
        model.trunk.architecture.block_names,
        ShiftedImages(start=0, count=400),
        shared_statistics=False,
        memory=1 << 28,
        augment=False,
        rng=np.random.default_rng(0),
    )
    fit = Fit(practice, Adam(3e-3), 32)
    for _ in range(4):
        model = run_to_completion(fit.run_averaged_epoch())
    return model


def _build_onnx_model(batch_norm):
    rng = np.random.default_rng(0)
    nodes = []
    weights = {}

    def append_node(op_type, name, **parameters):
        previous_output = nodes[-1].output[0] if nodes else "x"
        node_weights = {f"{name}.{key}": np.float32(value) for key, value in parameters.items()}
        weights.update(node_weights)
        attributes = {"strides": [2, 2], "pads": [1] * 4} if op_type == "Conv" else {}
        inputs = [previous_output, *node_weights]
        nodes.append(helper.make_node(op_type, inputs, [name], **attributes))

    for index, (in_channels, out_channels) in enumerate([(1, 8), (8, 16), (16, 16)]):
        kernel = rng.normal(0, 0.4 / in_channels**0.5, (out_channels, in_channels, 3, 3))
        append_node("Conv", f"conv{index}", weight=kernel)
        if batch_norm:
            ones, zeros = np.ones(out_channels), np.zeros(out_channels)
            append_node(
                "BatchNormalization", f"bn{index}", scale=ones, bias=zeros, mean=zeros, var=ones
            )
        append_node("Relu", f"relu{index}")
    append_node("Flatten", "flat")
    append_node("Gemm", "out", weight=rng.normal(0, 0.01, (256, 5)), bias=np.zeros(5))
    graph = helper.make_graph(
        nodes,
        "foreign",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 1, 28, 28])],
        [helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, ["n", 5])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
