"""Mirroring is applied only to labels whose own images show that it is harmless."""

import numpy as np
import pytest

from opl.protocol import messages
from opl.trainers.core.model import Recipe
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.summary import Summary
from opl.trainers.data.augmentation import AugmentedSamples
from opl.trainers.data.mirror_symmetry import are_images_mirror_symmetric
from tests.trainers.data.sample_files import encode_image, write_file
from tests.trainers.models.factories import ENGINE, IMAGE_SCHEMA, create_builtin_model
from tests.trainers.test_request_handler import create_handler


def generate_hooks(seed, directions, height=32, width=32):
    """Return an L-shaped mark at a random position and of either polarity, for each direction."""
    rng = np.random.default_rng(seed)
    images = rng.normal(128, 10, (len(directions), height, width, 3))
    side = height // 3
    for image, direction in zip(images, directions, strict=True):
        top, left = rng.integers(0, (height - side, width - side))
        mark = image[top : top + side, left : left + side][:, ::direction]
        mark[:, : side // 4] = mark[-side // 4 :] = rng.choice([20, 235])
    return images.astype(np.uint8)


def test_one_direction_is_asymmetric_and_a_mixture_is_not():
    for seed in range(4):
        assert not are_images_mirror_symmetric(generate_hooks(seed, [(-1) ** seed] * 16))
        assert are_images_mirror_symmetric(generate_hooks(seed, [1, -1] * 8))


@pytest.mark.parametrize(("height", "width"), [(32, 32), (60, 101)])
def test_only_symmetric_label_with_enough_images_is_mirrored(
    data_directory, start_catalog, height, width
):
    for label, directions in {"either": [1, -1] * 10, "few": [1, -1] * 2, "one": [1] * 20}.items():
        for index, image in enumerate(generate_hooks(len(label), directions, height, width)):
            write_file(data_directory / label / f"{index}.png", encode_image(image))
    recipe = Recipe(kind="image", shape=(height, width, 3))
    samples = start_catalog().select_samples(recipe, b"", part="all", shared=False)
    augmented = AugmentedSamples(samples, recipe, np.random.default_rng(0))
    augmented.read_batch(np.arange(len(samples.keys)))  # tests each label on its own images
    gradient = np.broadcast_to(np.arange(width, dtype=np.uint8)[:, None], recipe.shape)
    samples.read_batch = lambda rows: np.stack([gradient] * len(rows))
    rows = np.arange(len(samples.keys)).repeat(10)
    views = augmented.read_batch(rows)
    is_mirrored = views[:, 0, 0, 0] > views[:, 0, -1, 0]
    assert {samples.labels[target] for target in samples.targets[rows[is_mirrored]]} == {"either"}


def test_node_with_one_direction_sends_unmirrored_summary(data_directory, start_catalog):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 60, (24, 32, 32, 3), np.uint8)
    images[:, :, :16] += 150
    for index, image in enumerate(images):
        write_file(data_directory / f"lit/{index}.png", encode_image(image))
    model = create_builtin_model("cnn", IMAGE_SCHEMA, ("lit", "other"))
    handler = create_handler(ENGINE, model, start_catalog())
    request = messages.SummaryRequest(labels=("lit",), varied=True)
    reply, content = run_to_completion(handler.handle_request(request, b"", 1 << 28))
    (mean,) = Summary.from_bytes(reply.counts, content, model.trunk.architecture.width).means
    extractor = ENGINE.create_extractor(model.trunk)
    original, mirrored = (extractor(x.copy()).mean(axis=0) for x in (images, images[:, :, ::-1]))
    direction = mirrored - original
    assert (mean - original) @ direction / (direction @ direction) < 0.08
