"""Real images for tests, from the demo's Fashion-MNIST subset."""

from functools import cache

import numpy as np
from PIL import Image

from opl.lab.scenario import DEMO_SCENARIO_PATH

LABELS = ("t-shirt", "trouser", "pullover", "dress", "coat")
TEST_DATA_PATH = DEMO_SCENARIO_PATH.with_name("test.npz")
# `model.size` for tests that train. A step needs a twelfth of the operations that it does at 28.
SMALL_IMAGE_SIZE = 8


@cache
def load_images(label, split="train"):
    with np.load(DEMO_SCENARIO_PATH.with_name(f"{split}.npz")) as arrays:
        return arrays["x"][arrays["y"] == LABELS.index(label)]


def write_npz(path, labels, samples_per_label=60, start_index=0):
    """Write training images of each of `labels`, from `start_index` on. Return `path`."""
    images = np.concatenate(
        [load_images(label)[start_index : start_index + samples_per_label] for label in labels]
    )
    np.savez(path, x=images, y=np.repeat(range(len(labels)), samples_per_label), classes=labels)
    return path


def write_image_directory(path, labels, samples_per_label=30, start_index=0):
    """Write images as `write_npz` does, but as PNG files in a directory for each label."""
    for label in labels:
        (path / label).mkdir(parents=True, exist_ok=True)
        for index in range(start_index, start_index + samples_per_label):
            Image.fromarray(load_images(label)[index]).save(path / label / f"{index}.png")
    return path
