"""Augmentation of each kind of sample."""

import numpy as np
import pytest

from opl.trainers.core.model import Recipe
from opl.trainers.data.augmentation import augment_batch


def augment_copies(kind, sample):
    batch = np.stack([sample] * 200)
    recipe = Recipe(kind=kind, shape=sample.shape)
    result = augment_batch(batch, recipe, np.random.default_rng(0), may_mirror=True)
    assert (result.shape, result.dtype) == (batch.shape, batch.dtype)
    assert (batch == sample).all()
    return result


@pytest.mark.parametrize(
    ("channels", "expected_columns"), [(1, {*range(6, 15)}), (3, {*range(6, 15), *range(17, 26)})]
)
def test_images_shift_by_an_eighth_and_only_colour_is_mirrored(channels, expected_columns):
    image = np.zeros((24, 32, channels), np.uint8)
    image[12, 10] = 255
    _, rows, columns = np.nonzero(augment_copies("image", image)[..., 0])
    assert set(rows) == set(range(9, 16))
    assert set(columns) == expected_columns


def test_spectrogram_shifts_in_time_but_not_in_frequency():
    spectrogram = np.zeros((64, 40), np.float32)
    spectrogram[32, 7] = 1
    _, frames, bands = np.nonzero(augment_copies("audio", spectrogram) == 1)
    assert (set(frames), set(bands)) == (set(range(24, 41)), {7})
    assert 150 < len(frames) < 200  # a few are masked


def test_series_preserves_its_mean():
    window = np.stack([np.full(64, 9.8), np.sin(np.arange(64))], axis=1).astype(np.float32)
    result = augment_copies("series", window)
    assert np.allclose(result[..., 0], 9.8)
    assert 0.03 < result[..., 1].max(axis=1).std() < 0.1


def test_rows_and_text_are_unchanged():
    for kind in ("rows", "text"):
        assert (augment_copies(kind, np.arange(5)) == np.arange(5)).all()
